"""A node provider for Ray's autoscaler, whose nodes are processes that take as long to come as a small machine."""

import time

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class SlowNodes(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **options):
        time.sleep(35)
        super().create_node_with_resources_and_labels(*arguments, **options)
