"""What the routes of the Tinker and Loops SDKs share. Both SDKs drive the same kind of run."""
