"""Stands in for the API server, in states that the test cluster cannot be put in."""

from replaymesh_operator.api import ApiError


class FakeApi:
    """`objects` has, by plural, a list of objects or the status with which reading them fails."""

    def __init__(self, **objects):
        self._objects = objects
        self.deleted = []

    def across_namespaces(self):
        return self

    def find(self, kind, labels="", *, fields=""):
        found = self._objects.get(kind.plural, [])
        if isinstance(found, int):
            raise ApiError(found, "refused")
        return found

    def get(self, kind, name):
        return next((each for each in self.find(kind) if each["metadata"]["name"] == name), None)

    def delete(self, kind, seen, *, by_force=False):
        self.deleted.append((kind.name, seen["metadata"]["name"], by_force))
