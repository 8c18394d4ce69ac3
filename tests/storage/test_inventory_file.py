"""A shard says when it cannot keep its inventory."""

from replaymesh.model.inventory import Inventory
from replaymesh_shard.inventory_file import InventoryFile


def test_failed_writes_are_logged_once_and_tried_again(tmp_path, caplog):
    (path := tmp_path / "inventory.json").mkdir()
    file, inventory = InventoryFile(path), Inventory(ordinal=0, config="{}", bytes=0, tables={})
    for _ in range(3):
        file.write(inventory)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    for part in (f"{path} cannot be written", "Is a directory", "loss could go unnoticed"):
        assert part in record.getMessage()
    path.rmdir()
    file.write(inventory)
    assert path.is_file() and len(caplog.records) == 1
