import matplotlib.legend
import pytest

from tff_clientdp.report.figures import page_figures


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def test_a_run_has_four_panels(run, results):
    record = run()
    figure = results(record).plot()
    assert titles(figure) == ["Test accuracy", "ε spent", "Clip norm", "Signal-to-noise"]
    assert list(figure.axes[1].lines[0].get_ydata()) == list(record.rounds.epsilon)


def test_panels_follow_what_was_recorded(run, results):
    plain = run(metric="rmse", clipping="none", noise_multiplier=None)
    assert titles(results(plain).plot()) == ["Test RMSE"]
    median = results(run(clipping="median", diagnostics=True))
    main, diagnostics = page_figures(median.study).values()
    assert titles(main)[1] == "Nominal ε (not a guarantee)"
    assert [title.endswith("(not private)") for title in titles(diagnostics)] == [True] * 4


def test_a_comparison_sets_fixed_clip_norms_against_level_lines(comparison):
    main, more = page_figures(comparison.study).values()
    finals = main.axes[2]
    assert finals.get_xscale() == "log"
    assert finals.lines[0].get_xydata().tolist() == [[0.1, 0.7], [1, 0.88], [10, 0.4]]
    levels = [line.get_ydata()[0] for line in finals.lines if list(line.get_xdata()) == [0, 1]]
    assert levels == [0.95, 0.9]
    assert titles(more) == ["ε spent (the lines coincide)", "Signal-to-noise"]
    assert "no privacy" not in [text.get_text() for text in more.legends[0].get_texts()]


def test_a_sweep_shows_mean_and_spread(run, results):
    runs = [run("a", score=score) for score in (0.7, 0.8, 0.9)]
    mean, _, (bar,) = results(*runs).plot().axes[0].containers[0]
    assert mean.get_xdata()[0] == pytest.approx(0.8)
    assert bar.get_segments()[0][:, 0] == pytest.approx([0.7, 0.9])


def test_thirty_labels_do_not_overlap(run, results):
    figure = results(*(run(f"setting {i}", score=i / 30) for i in range(30))).plot()
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) == 30
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_labels_stay_text(run, results):
    labels = ["_hidden", r"$\frac{$ 5"]
    figure = results(*map(run, labels)).plot()
    (legend,) = figure.findobj(matplotlib.legend.Legend)
    assert [text.get_text() for text in legend.get_texts()] == labels
    assert figure._repr_png_().startswith(b"\x89PNG")
