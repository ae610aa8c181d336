"""Fixed against adaptive clipping on MNIST, at one budget, beside no privacy."""

from common import parse, parser, save_figure, save_table

import tff_clientdp as cdp

if __name__ == "__main__":
    arguments = parse(parser(__doc__))
    data = cdp.load_data(arguments.data, clients=1000, examples_per_client=60)
    settings = cdp.Settings(epsilon=8, delta=1e-5, rounds=2 if arguments.quick else 50, seed=0)
    results = cdp.compare(data, settings, out=arguments.runs / "compare-mnist")
    save_table(results.table, arguments.results / "compare_mnist.csv")
    save_figure(results.plot(), arguments.results / "compare_mnist.png")
