"""Users' agents, and the OpenAI-style endpoint through which they talk to the policy."""
