"""Python imports this at start-up. It does nothing until the process imports torch."""

import importlib.util
import sys


class TorchWatcher:
    searching = False

    def find_spec(self, name, path, target=None):
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module):
                execute(module)
                importlib.import_module("standin_kernels").prepare()

            spec.loader.exec_module = execute_and_prepare
        return spec


sys.meta_path.insert(0, TorchWatcher())
