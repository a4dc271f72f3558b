"""What is in a checkpoint's folder, for the processes that write it and those that read it."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Trainer ranks write full weights in parallel, each into a subfolder named by this prefix and its rank.
PART_FOLDER = "part-"
MANIFEST_FILE = "arbor.json"
# The optimizer has its own folder, since SGLang reads any safetensors file beside the weights as weights.
TRAINING_FOLDER = "training"
OPTIMIZER_FILE = f"{TRAINING_FOLDER}/optimizer.safetensors"
REFERENCE_FILE = f"{TRAINING_FOLDER}/reference.safetensors"
CHAT_TEMPLATE_FILE, GENERATION_CONFIG = "chat_template.jinja", "generation_config.json"
