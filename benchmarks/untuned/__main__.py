"""python -m benchmarks.untuned [NAME ...]"""

from benchmarks.untuned._compare import main

if __name__ == "__main__":
    main()
