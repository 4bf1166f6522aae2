name: openrlhf
