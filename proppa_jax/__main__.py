from proppa_jax.cli import main

main()
