"""What happens when: groups come in, steps close, the trainer trains, versions go live."""
