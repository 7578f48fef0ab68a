from prefixwall.cli.main import main

# vLLM spawns its processes, and each of them imports this module again.
if __name__ == "__main__":
    main()
