"""Fine-tuning jobs: runs that work through a file with SFT or DPO, and then end."""
