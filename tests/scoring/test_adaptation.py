"""Simulated embeddings, whose noise falls with the duration: speaker + session + noise / √seconds."""

import numpy as np
import pytest
from llreval.quick_eval import scoreslabels_2_eer_cllr_mincllr

from mpitrain.errors import InputError
from mpitrain.scoring.adaptation import pairing, scorers
from mpitrain.scoring.adaptation.adapted import Adapted
from mpitrain.scoring.adaptation.choice import fit_adapted, format_choice, held_out_scores
from mpitrain.scoring.adaptation.durations import Lengths
from mpitrain.scoring.adaptation.pairing import Cuts, Labelled, choose_utterances, cut_spans, draw_pairs
from mpitrain.scoring.decisions import Enrolled, Rule, Voices
from mpitrain.scoring.pairs import Cosine
from mpitrain.scoring.system import Method

DIM, SECONDS = 24, np.array([0.5, 1, 2, 4])
WEIGHTS = {"embedding.mean": np.zeros(DIM)}


@pytest.fixture(scope="module", autouse=True)
def fewer_trials():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairing, "TARGETS", 6000)
        patch.setattr(pairing, "NONTARGETS", 20_000)
        patch.setattr(scorers, "MOST_BLOCKS", 2)
        yield


def embed(random, voices, seconds, channel=0.3):
    """Each in a session of its own."""
    return voices + random.normal(0, np.sqrt(channel**2 + 1 / seconds), voices.shape)


def simulate(speakers, sessions=3, each=3, channel=0.3, seed=0):
    random = np.random.default_rng(seed)
    utterance, step = np.divmod(np.arange(speakers * sessions * each * len(SECONDS)), len(SECONDS))
    session, seconds = utterance // each, SECONDS[step]
    labels = Labelled(session // sessions, session, utterance, 0 * session)
    vectors = random.standard_normal((speakers, DIM))[labels.speaker]
    vectors += (channel * random.standard_normal((speakers * sessions, DIM)))[session]
    return Cuts(
        labels, vectors + random.standard_normal(vectors.shape) / np.sqrt(seconds)[:, None], seconds, step
    )


@pytest.fixture(scope="module")
def fitted():
    adapted, summary = fit_adapted(simulate(60), WEIGHTS)
    return Adapted.from_weights(adapted.arrays()), summary


def new_trials(adapted, enrol_seconds, count, test_seconds):
    """Ratios and labels for 400 new speakers, and their lengths."""
    random = np.random.default_rng(1)
    voices = random.standard_normal((400, DIM))
    enrol = np.mean([embed(random, voices, enrol_seconds) for _ in range(count)], axis=0)
    test, same = embed(random, voices, test_seconds), np.eye(400, dtype=bool).ravel()
    scores = (adapted.scorer.project(enrol) @ adapted.scorer.project(test).T).ravel()
    return scores, same, Lengths(count * enrol_seconds, count, test_seconds)


@pytest.mark.parametrize("case", [(0.5, 1, 0.5), (4, 1, 4), (0.7, 1, 3), (1, 6, 1), (3, 3, 0.5)])
def test_new_speakers_are_calibrated_at_each_length_and_get_the_false_accepts_asked_for(fitted, case):
    scores, same, lengths = new_trials(fitted[0], *case)
    ratios = fitted[0].calibration(scores, lengths)
    _, cllr, least = scoreslabels_2_eer_cllr_mincllr(ratios, same.astype(int))
    assert cllr < least + 0.03
    assert 0.007 < np.mean(ratios[~same] >= fitted[0].calibration.threshold(0.01, lengths)) < 0.014


def test_unknown_lengths_get_one_map_and_others_are_clamped(fitted):
    def ratio(*lengths):
        return fitted[0].calibration(np.array(0.8), Lengths(*lengths))

    assert ratio(np.nan, 1, 1) == ratio(4, 1, np.nan) == ratio(np.nan, 1, np.nan)
    assert ratio(0.5, 1, 0.5) < ratio(np.nan, 1, np.nan) < ratio(4, 1, 4)
    assert (ratio(600, 1, 0.01), ratio(200, 100, 1)) == pytest.approx((ratio(0.5, 1, 4), ratio(2 * 6, 6, 1)))


def test_cosine_stays_where_it_is_the_right_model_and_goes_where_it_is_not(fitted):
    assert fitted[1]["method"] == "cosine" and "supports no other" in format_choice(fitted[1])
    strong = np.where(np.arange(DIM) < 3, 5, 0.1)
    adapted, summary = fit_adapted(simulate(20, channel=strong), WEIGHTS)
    rows = {row["method"]: row for row in summary["methods"]}
    assert (
        adapted.method in ("plda", "dplda") and rows[summary["method"]]["eer"] < 0.7 * rows["cosine"]["eer"]
    )
    summary = fit_adapted(simulate(6, channel=strong), WEIGHTS)[1]
    assert summary["method"] == "cosine" and "would be noise" in summary["reason"]


def test_training_the_dplda_lowers_the_plda_s_loss():
    cuts = simulate(16)
    x, same = cuts.vectors, np.equal.outer(cuts.labels.speaker, cuts.labels.speaker)
    used = np.not_equal.outer(cuts.labels.session, cuts.labels.session)
    plda, dplda = (
        scoreslabels_2_eer_cllr_mincllr(s.block(s.project(x), s.project(x))[used], same[used].astype(int))
        for s in (fit(cuts, np.zeros(DIM)) for fit in (scorers.shrunk_plda, scorers.trained_dplda))
    )
    assert dplda[2] < plda[2] and dplda[1] < dplda[2] + 0.02


def test_no_trial_is_scored_by_a_scorer_that_saw_its_speakers():
    cuts = simulate(7)
    cuts = Cuts(cuts.labels, np.eye(7)[cuts.labels.speaker], cuts.seconds, cuts.step)
    pairs = draw_pairs(cuts)

    def blind_to_those_seen(seen):
        return Cosine(lda=np.diag(1 - seen.vectors.max(axis=0)) @ (1 + np.eye(7)))

    assert held_out_scores(blind_to_those_seen, cuts, pairs, 5)[0] == pytest.approx(
        np.where(pairs.targets, 1, 0.9)
    )


@pytest.mark.parametrize(("sessions", "apart"), [(3, "session"), (1, "utterance")])
def test_targets_cross_sessions_if_they_can_and_nontargets_have_one_gender(sessions, apart):
    cuts = simulate(6, sessions)
    labels = Labelled(*list(vars(cuts.labels).values())[:3], cuts.labels.speaker % 2)
    marks = np.eye(labels.utterance.max() + 1)[getattr(labels, apart)]
    pairs = draw_pairs(Cuts(labels, marks, cuts.seconds, cuts.step))
    assert not (pairs.enrolments[pairs.enrol] * marks[pairs.test]).any()
    assert (pairs.speakers[0] % 2 == pairs.speakers[1] % 2).all() and pairs.lengths.enrol_count.max() > 1


def test_a_large_set_is_sampled_with_its_sessions(monkeypatch):
    monkeypatch.setattr(pairing, "MOST_UTTERANCES", 60)
    utterance = np.arange(30 * 50)
    speaker = utterance // 50
    labels = Labelled(
        speaker, 2 * speaker + ((utterance % 50 == 0) & (speaker % 3 == 0)), utterance, 0 * speaker
    )
    chosen = labels[choose_utterances(labels)]
    assert (len(chosen.speaker), len({*chosen.session}), {*(chosen.speaker % 3)}) == (60, 20, {0})
    assert [end - start for start, end in cut_spans(298, 0.01)] == [50, 100, 200, 298]
    assert cut_spans(30, 0.01) == [(0, 30)] and max(end - a for a, end in cut_spans(10**6, 0.01)) == 3200


def test_data_that_can_teach_nothing_is_refused():
    with pytest.raises(InputError, match="no speaker has two"):
        fit_adapted(simulate(5, sessions=1, each=1), WEIGHTS)
    cuts = simulate(5, sessions=2)
    opposite = np.eye(DIM)[cuts.labels.speaker] * (-1.0) ** cuts.labels.session[:, None] + 0.01 * cuts.vectors
    with pytest.raises(InputError, match="score no higher"):
        fit_adapted(Cuts(cuts.labels, opposite, cuts.seconds, cuts.step), WEIGHTS)


@pytest.mark.parametrize("size", [3, 100])
def test_strangers_are_named_at_the_rate_asked_for_whatever_the_size_of_the_gallery(fitted, size):
    random, adapted = np.random.default_rng(2), fitted[0]
    voices = random.standard_normal((size, DIM))
    gallery = Voices(embed(random, voices, 4), np.full(size, 4.0), np.ones(size))
    enrolled = Enrolled(Method("cosine", adapted.scorer, DIM, {}, adapted), None, gallery)

    def named(vectors, rule):
        queries = (Voices(row[None], np.array([4.0]), np.ones(1)) for row in embed(random, vectors, 4))
        return [enrolled.identify([*map(str, range(size))], query, rule, 1) for query in queries]

    assert (
        0.04 < np.mean([*map(bool, named(random.standard_normal((600, DIM)), Rule(false_accept=0.1)))]) < 0.14
    )
    known = named(voices, Rule(p_target=0.8))
    assert np.mean([result.speaker == str(n) for n, result in enumerate(known)]) > 0.6
    assert known[0].threshold == pytest.approx(np.log(size * 0.2 / 0.8))
    (rare,), (rarer,) = (named(voices[:1], Rule(false_accept=rate)) for rate in (1e-5, 1e-6))
    assert "too small" in rare.note and rarer.threshold == pytest.approx(rare.threshold + np.log(10))
