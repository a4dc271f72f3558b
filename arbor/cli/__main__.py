from arbor.cli import app

app(prog_name="arbor")
