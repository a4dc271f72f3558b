"""The built-in inference process. It serves the part of SGLang's HTTP protocol that Arbor uses."""

from arbor.processes.garbage import begin_imports

# Garbage collection slows imports down, so it is made rare here, before `__main__` imports torch.
begin_imports()
