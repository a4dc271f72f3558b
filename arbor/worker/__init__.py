"""The built-in inference process. It serves the part of SGLang's HTTP protocol that Arbor uses."""

from arbor.processes.garbage import begin_imports

# This file runs before `__main__` imports torch, which is when the setting matters most.
begin_imports()
