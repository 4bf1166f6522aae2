name: nemo_aligner
