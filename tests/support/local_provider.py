"""A node provider for `ray up` whose nodes are processes on this machine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.command_runner import CommandRunnerInterface


class Shell(CommandRunnerInterface):
    def run(self, cmd=None, environment_variables=None, **_):
        given = (environment_variables or {}).items()
        texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in given}
        subprocess.run(["bash", "-c", cmd], env=os.environ | texts, check=True)

    def run_rsync_up(self, source, target, options=None):
        path = Path(target).expanduser()
        if not (path.exists() and path.samefile(source)):
            shutil.copy(source, path)

    def remote_shell_command_str(self):
        return "bash"


class Provider(FakeMultiNodeProvider):
    """Its head is there from the start, and `ray up` only tags it."""

    def create_node(self, node_config, tags, count):
        self.set_node_tags(self._head_node_id, tags)

    def create_node_with_resources_and_labels(self, *arguments, **keywords):
        os.environ.pop("RAY_OVERRIDE_RESOURCES", None)  # the head's, which a node would take too
        super().create_node_with_resources_and_labels(*arguments, **keywords)

    def set_node_tags(self, node_id, tags):
        self._nodes[node_id]["tags"] |= tags

    def terminate_node(self, node_id):
        if node_id != self._head_node_id:
            super().terminate_node(node_id)

    def get_command_runner(self, *_, **__):
        return Shell()
