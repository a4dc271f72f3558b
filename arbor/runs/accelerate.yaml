compute_environment: LOCAL_MACHINE
distributed_type: "NO"
