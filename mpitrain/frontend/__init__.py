"""From audio to what the network takes: filterbanks, VAD, normalisation and acoustic effects."""
