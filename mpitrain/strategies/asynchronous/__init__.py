"""A parameter server (Odena, 2016), and its workers: real ranks, or simulated in one process."""
