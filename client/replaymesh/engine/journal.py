"""Every kind of change that a shard's state can undergo. They are declared in `entries`."""

# A module's public names are its entries, which are not to be listed a second time.
# ruff: noqa: F403
from replaymesh.engine.entries.draws import *
from replaymesh.engine.entries.overwrites import *
from replaymesh.engine.entries.removals import *
from replaymesh.engine.entries.resizing import *
from replaymesh.engine.entries.saved import *
from replaymesh.engine.entries.stages import *
from replaymesh.engine.entries.tables import *
from replaymesh.engine.entries.topics import *
from replaymesh.engine.entries.writes import *
from replaymesh.engine.entry import ID_RUN as ID_RUN
from replaymesh.engine.entry import NO_ID as NO_ID
from replaymesh.engine.entry import Durable as Durable
from replaymesh.engine.entry import Entry as Entry
from replaymesh.engine.entry import Outcome as Outcome
from replaymesh.engine.ledger import Ledger as Ledger
