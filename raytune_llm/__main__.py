from raytune_llm.cli import main

main()
