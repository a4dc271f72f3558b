"""The built-in inference process. It serves the part of SGLang's HTTP protocol that Arbor uses."""

from arbor.garbage import collect_rarely

# Here, since `__main__` imports torch before its first statement.
collect_rarely()
