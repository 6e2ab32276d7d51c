"""Chains and single variables: Viterbi and forward-backward."""
