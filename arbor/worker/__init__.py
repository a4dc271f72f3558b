"""The built-in inference process. It serves the part of SGLang's HTTP protocol that Arbor uses."""
