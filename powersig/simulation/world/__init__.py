"""Jobs, hosts, GPUs and probes drawn at random, so that nothing but the work itself tells a recording's label."""
