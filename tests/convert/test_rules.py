"""What rules do beyond the random layouts, and what they refuse."""

import json
import re
from pathlib import Path

import pytest
import torch
from cli_support import report, run, save
from convert_support import described, inspected
from safetensors.torch import load_file, save_file

import ckpt


def counting(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).reshape(
        shape
    )


def rule(name, **keys):
    lines = [f"{key} = {json.dumps(value)}" for key, value in {"name": name, **keys}.items()]
    return "[[tensor]]\n" + "\n".join(lines) + "\n"


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.source, self.ranks, self.dest = (folder / name for name in ("in", "ranks", "out"))

    def rules(self, text):
        path = self.folder / "rules.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def reshard(self, tensors, layout, rules, *options, code=0):
        save_file(tensors, self.source)
        given = ["--layout", layout, "--rules", self.rules(rules), "--to", "safetensors"]
        return run("reshard", self.source, self.dest, *given, *options, code=code)

    def cut(self, tensors, layout, rules, *options):
        """Each rank's tensors, once it is shown that they join again."""
        self.reshard(tensors, layout, rules, *options)
        assert inspected(self.dest) == described(tensors)
        count = len(list(self.dest.glob("rank*")))
        return [load_file(self.dest / f"rank{rank}.safetensors") for rank in range(count)]

    def join(self, ranks, layout, rules, *options, code=0):
        self.ranks.mkdir(exist_ok=True)
        for rank, state in enumerate(ranks):
            torch.save(state, self.ranks / f"rank{rank}.pt")
        given = ["--from", layout, "--rules", self.rules(rules), *options]
        done = run("convert", self.ranks, self.dest, *given, code=code)
        assert self.dest.exists() == (code == 0)
        return done.stderr if code else ckpt.load(self.dest)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_uneven_shards_end_with_an_empty_one(bench):
    ranks = bench.cut({"w": counting(5, 3)}, "tp=4", rule("w", tp=0))
    assert [len(own["w"]) for own in ranks] == [2, 2, 1, 0]


def test_fsdp_cuts_what_tp_left(bench):
    ranks = bench.cut({"w": counting(5)}, "tp=2,fsdp=2", rule("w", tp=0))
    assert [own["w"].tolist() for own in ranks] == [[0, 1], [3], [2], [4]]


def test_ragged_shares_are_cut_as_given_and_any_widths_join(bench):
    whole = counting(2, 12)
    ranks = bench.cut({"w": whole}, "tp=3", rule("w", tp=1, shares=[3, 0, 1]))
    assert [own["w"].shape[1] for own in ranks] == [9, 0, 3]
    pieces = [{"w": piece} for piece in whole.split([1, 7, 4], 1)]
    assert bench.join(pieces, "tp=3", rule("w", tp=1), "--force")["w"].equal(whole)


def test_padding_of_a_vocabulary_never_counts_as_data(bench):
    whole = counting(50257, 1)
    padded = torch.cat([whole, torch.full((47, 1), -1.0)])
    rules = rule("embed", tp=0, pad=128, size="vocab")
    ranks = [{"embed": piece} for piece in padded.chunk(3)]
    assert "--set vocab=N" in bench.join(ranks, "tp=3", rules, code=1)
    assert bench.join(ranks, "tp=3", rules, "--set", "vocab=50257")["embed"].equal(whole)
    cut = bench.cut({"embed": whole}, "tp=4", rules, "--force")
    again = torch.cat([own["embed"] for own in cut])
    assert again.shape == (50688, 1)
    assert again[:50257].equal(whole)
    assert not again[50257:].any()


SCALES = '[scales]\nsuffix = "_scale"\nblock = [4, 4]\n'


def quantized(rows, columns):
    weight = counting(rows, columns).to(torch.uint8).view(torch.float8_e4m3fn)
    return {"w": weight, "w_scale": counting(-(-rows // 4), -(-columns // 4))}


@pytest.mark.parametrize("layout", ["tp=2", "fsdp=2"])
def test_scales_stay_with_their_blocks(bench, layout):
    tensors = quantized(10, 6)
    ranks = bench.cut(tensors, layout, SCALES + rule("w", tp=0))
    assert [len(own["w"]) for own in ranks] == [8, 2]
    assert [own["w_scale"].tolist() for own in ranks] == [[[0, 1], [2, 3]], [[4, 5]]]
    joined = bench.join(ranks, layout, SCALES + rule("w", tp=0), "--force")
    assert described(joined) == described(tensors)


def test_a_cut_through_a_block_is_refused(bench):
    done = bench.reshard(quantized(12, 4), "tp=2", SCALES + rule("w", tp=0, groups=2), code=1)
    assert "'w_scale': the shard 0:6 of its weight cuts through a block of 4" in done.stderr


def test_virtual_stages_can_number_their_own_layers(bench):
    tensors = {f"l.{layer}.w": counting(1, start=layer) for layer in range(6)}
    rules = "[pipeline]\nstages = [1, 2, 2, 1]\n" + rule("l.{layer}.w", local="c{chunk}.{layer}")
    ranks = bench.cut(tensors, "pp=2,vpp=2", rules)
    assert [{name: int(x) for name, x in own.items()} for own in ranks] == [
        {"c0.0": 0, "c1.0": 3, "c1.1": 4},
        {"c0.0": 1, "c0.1": 2, "c1.0": 5},
    ]
    assert described(bench.join(ranks, "pp=2,vpp=2", rules, "--force")) == described(tensors)


def test_uneven_stages_are_seen_in_the_files(bench):
    ranks = [{f"l.{i}.w": counting(1, start=first + i) for i in range(count)}
             for first, count in ((0, 1), (1, 3))]  # fmt: skip
    joined = bench.join(ranks, "pp=2", rule("l.{layer}.w"))
    assert {name: int(x) for name, x in joined.items()} == {f"l.{i}.w": i for i in range(4)}


def test_stacked_layers_go_to_their_stages(bench):
    ranks = bench.cut({"w": counting(4, 2)}, "pp=2,vpp=2", rule("w", pp=0))
    assert [own["w"][:, 0].tolist() for own in ranks] == [[0, 4], [2, 6]]


def test_experts_of_one_local_name_all_survive_and_rng_stays_with_its_rank(bench):
    ranks = [
        {"experts.0.w": counting(4, 4, start=100 * r), "rng": counting(2 + r), "seen": r, "step": 5}
        for r in range(2)
    ]
    joined = bench.join(ranks, "ep=2", rule("experts.{expert}.w") + rule("rng", copies="per-rank"))
    assert joined["step"] == 5
    for rank, own in enumerate(ranks):
        assert joined[f"experts.{rank}.w"].equal(own["experts.0.w"])
        its = ckpt.load(bench.dest, rank=rank)
        assert its["rng"].equal(own["rng"])
        assert its["seen"] == rank


def test_supposed_copies_that_differ_name_the_tensor_and_the_ranks(bench):
    ranks = [{"experts.0.w": counting(4, 4)} for _ in range(3)]
    ranks[2]["experts.0.w"][3, 3] += 1
    error = bench.join(ranks, "dp=3", rule("experts.0.w"), code=1)
    assert "'experts.0.w' should be equal on ranks 0 and 2, but differs" in error
    given = ["--from", "dp=3", "--rules", bench.folder / "rules.toml"]
    assert "ranks 0 and 2" in run("verify", bench.ranks, *given, code=1).stdout


def test_averaged_parameters_and_their_moments_become_the_mean(bench):
    ranks = [
        {"model": {"norm": counting(3, start=r)}, "o": {"state": {"norm": {"m": counting(3) * r}}}}
        for r in (1, 2)
    ]
    joined = bench.join(ranks, "tp=2", rule("norm", copies="average"))
    assert joined["model"]["norm"].tolist() == [1.5, 2.5, 3.5]
    assert joined["o"]["state"]["norm"]["m"].tolist() == [0, 1.5, 3]


def test_a_run_with_per_rank_copies_can_be_averaged(bench):
    root = save(bench.source, [3], {"norm": ckpt.PerRank(counting(3)), "w": counting(2), "n": 1})
    rules = bench.rules(rule("norm", copies="average"))
    run("convert", root, bench.dest, "--from", "dp=1", "--rules", rules)
    assert report("inspect", bench.dest)["tensors"]["norm"]["placement"] == "replicated"
    assert inspected(bench.dest) == inspected(root)


def trained(optimizer, weight, gradient, named=True):
    parameter = torch.nn.Parameter(weight.clone())
    parameter.grad = gradient.clone()
    made = optimizer([("w", parameter)] if named else [parameter], lr=0.1)
    made.step()
    return {"model": {"w": weight}, "optim": made.state_dict()}


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "optimizer", [torch.optim.AdamW, sgd, torch.optim.Adafactor, torch.optim.Muon]
)
def test_state_of_sharded_optimizers_joins_to_that_of_the_unsharded_one(bench, optimizer, dim):
    weight, gradient = counting(5, 7), counting(5, 7, start=1).sin()
    shards = zip(weight.chunk(2, dim), gradient.chunk(2, dim), strict=True)
    joined = bench.join([trained(optimizer, *pair) for pair in shards], "tp=2", rule("w", tp=dim))
    whole = trained(optimizer, weight, gradient)["optim"]
    assert whole["state"][0]
    torch.testing.assert_close(joined["optim"]["state"]["w"], whole["state"][0])
    assert joined["optim"]["param_groups"][0]["params"] == ["w"]


def test_numbered_state_is_matched_only_where_the_rules_say_how(bench):
    weight = counting(4, 2)
    ranks = [trained(sgd, half, half, named=False) for half in weight.chunk(2)]
    for lax in ("", 'otherwise = "per-rank"\n'):
        assert 'positions = "model"' in bench.join(ranks, "tp=2", lax + rule("w", tp=0), code=1)
    joined = bench.join(ranks, "tp=2", 'positions = "model"\n' + rule("w", tp=0))
    assert joined["optim"]["state"]["w"]["momentum_buffer"].equal(weight)


def test_groups_list_each_rank_s_own_parameters_and_join_again(bench):
    model = torch.nn.ModuleDict({"l": torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))})
    optimizer = torch.optim.Adam(model.parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    root = save(bench.source, [1], {"model": model, "optim": optimizer})
    rules = bench.rules(rule("l.{layer}.*"))
    run("reshard", root, bench.dest, "--layout", "pp=2", "--rules", rules, "--to", "torch")
    second = torch.load(bench.dest / "rank1.pt", weights_only=True)
    assert second["optim"]["param_groups"][0]["params"] == ["l.0.weight", "l.0.bias"]
    assert second["model"]["l.0.bias"].equal(model["l"][1].bias)
    run("diff", root, bench.dest)


def test_state_of_another_shape_is_refused_rather_than_copied(bench):
    tensors = {"model.w": counting(4, 4), "optim.state.w.blocks": counting(2)}
    error = bench.reshard(tensors, "tp=2", rule("w", tp=0), code=1).stderr
    assert "'optim.state.w.blocks': its shape [2] does not follow from the [4, 4]" in error


def test_fused_tensors_with_different_scales_are_refused(bench):
    rules = SCALES + '[[tensor]]\nfuse = ["a", "b"]\nlocal = "ab"\ntp = 0\nparts = [1, 1]\n'
    tensors = {
        "a": counting(2),
        "b": counting(2),
        "a_scale": counting(),
        "b_scale": counting(start=1),
    }
    assert "'a_scale' and 'b_scale' differ" in bench.reshard(tensors, "tp=2", rules, code=1).stderr


def test_unmatched_and_ambiguous_tensors_are_all_listed(bench):
    tensors = {name: counting(2) for name in ("a.w", "b.w", "stray", "other")}
    error = bench.reshard(tensors, "tp=2", rule("w", tp=0) + rule("b.*"), code=1).stderr
    assert re.search(r"'b.w': it matches the rules at both \S+rules.toml:1 and \S+:4", error)
    assert "'stray': no rule matches it" in error
    assert "'other': no rule matches it" in error
    assert "a.w" not in error
    assert not bench.dest.exists()


def test_a_dry_run_explains_each_tensor_and_writes_nothing(bench):
    tensors = {"l.1.w": counting(4, 2), "l.0.w": counting(4, 2), "n": counting(2)}
    rules = rule("l.{layer}.w", tp=0) + rule("n", stage="last")
    done = bench.reshard(tensors, "tp=2,pp=2", rules, "--dry-run", "--json")
    found = json.loads(done.stdout)["tensors"]
    assert found.keys() == tensors.keys()
    assert found["l.1.w"]["rule"].endswith("rules.toml:1")
    assert found["l.1.w"]["placement"] == "tp on dimension 0, pp rank 1"
    assert (found["l.1.w"]["local_name"], found["l.1.w"]["local_shape"]) == ("l.0.w", [2, 2])
    assert sorted(path.name for path in bench.folder.iterdir()) == ["in", "rules.toml"]


@pytest.mark.parametrize(
    ("ranks", "layout", "cause"),
    [
        ([{"w": counting(2)}] * 3, "tp=2", "'rank2.pt', which belongs to no rank"),
        ([{"w": counting(2)}] * 2, "tp=3", "rank2.pt"),
        ([{"w": counting(2)}, {}], "tp=2", "'w': rank 1 lacks it"),
        ([{"w": counting(2, 2)}, {"w": counting(2, 3)}], "tp=2", "it is float32 [2, 3], where"),
        ([{"w": counting(2)}, {"w": counting(2).half()}], "tp=2", "it is float16 [2], where"),
        ([{"w": counting(2)}] * 2, "dp=2,zero=3", "nothing records its shape"),
    ],
)
def test_files_that_do_not_fit_the_layout_are_refused(bench, ranks, layout, cause):
    assert cause in bench.join(ranks, layout, rule("w", tp=0), code=1)


def test_rules_can_name_the_files(bench):
    rules = 'files = "mp_{tp:02}/{dp}.bin"\n' + rule("w", tp=0)
    bench.reshard({"w": counting(4)}, "tp=2,dp=2", rules)
    assert load_file(bench.dest / "mp_01/1.bin")["w"].tolist() == [2, 3]
    (bench.dest / "ckpt-layout.json").unlink()
    given = ["--from", "tp=2,dp=2", "--rules", bench.folder / "rules.toml"]
    assert inspected(bench.dest, *given) == described({"w": counting(4)})


def test_rules_and_records_work_with_a_bom_crlf_and_any_key_order(bench):
    text = '\ufeff# über\r\n[[tensor]]\r\ntp = 0\r\nname = "w"\r\n'
    assert len(bench.cut({"w": counting(4)}, " tp = 2 ", text.encode())[0]["w"]) == 2
    record = bench.dest / "ckpt-layout.json"
    turned = dict(reversed(json.loads(record.read_text()).items()))
    record.write_text("\ufeff" + json.dumps(turned, indent=2), newline="\r\n")
    assert inspected(bench.dest) == described({"w": counting(4)})
    record.write_text(json.dumps({**turned, "entries": 3.5}))
    assert "ckpt-layout.json: it is malformed" in run("inspect", bench.dest, code=1).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step": -1}, "its step is not a whole number"),
        ({"step": 2.5}, "its step is not a whole number"),
        ({"step": 2**63}, "its step is not a whole number"),
        ({"entries": [{"name": "w", "dtype": "float32", "shape": [4.5]}]}, "the shape of 'w'"),
    ],
)
def test_a_record_whose_number_is_wrong_is_refused_and_not_rounded(bench, change, cause):
    bench.reshard({"w": counting(4)}, "tp=2", rule("w", tp=0))
    record = bench.dest / "ckpt-layout.json"
    record.write_text(json.dumps({**json.loads(record.read_text()), **change}))
    assert f"ckpt-layout.json: {cause}" in run("inspect", bench.dest, code=1).stderr


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("[[tensor]\n", "rules.toml:1: "),
        ('[[tensor]]\nnmae = "w"\n', "rules.toml:2: there is no key 'nmae'"),
        (rule("w", tp="0"), "rules.toml:3: tp must be a whole number"),
        (rule("w", tp=-1), "tp must be a whole number"),
        (rule("w", tp=3), "cuts dimension 3, but its shape is [4]"),
        (rule("w", groups=2), "groups needs tp"),
        (rule("w", tp=0, groups=3), "its length of 4 cannot be 3 groups"),
        (rule("w", tp=0, groups=0), "a size of 0"),
        (rule("w", tp=0, groups="heads"), "--set heads=N"),
        (rule("w", tp=0, parts=[1, 2]), "cannot be divided in the proportions"),
        (rule("w", tp=0, shares=[1, 1, 2]), "3 shares, but tp is 2"),
        (rule("w", stage="middle"), "stage must be one of"),
        (rule("{w"), "a brace without its mate"),
        (rule("**.w"), "two * in one word"),
        (rule("*", local="x"), "the same wildcards"),
        ('extends = "bert"\n', "none of the presets: gpt2, llama, mixtral"),
        ('files = "../{rank}"\n' + rule("w"), "inside the folder"),
        ('files = "{pp}"\n' + rule("w"), "would have the file '0'"),
        ("a = " + "[" * 100000, "rules.toml:1: "),
        (rule("w").encode("utf-16"), "UTF-16"),
        (b"#" * (2 << 20), "more than the 1.0 MiB allowed"),
    ],
    ids=lambda item: str(item)[:30],
)
def test_bad_rules_are_refused_with_the_place_and_cause(bench, rules, cause):
    assert cause in bench.reshard({"w": counting(4)}, "tp=2", rules, code=1).stderr
    assert not bench.dest.exists()


@pytest.mark.parametrize(
    "layout", ["", "tp", "tp=0", "tp=2,tp=2", "xp=2", "zero=4", "dp=99999,tp=99999", "order=tp-tp"]
)
def test_a_bad_layout_is_wrong_usage(bench, layout):
    assert "--layout" in run("reshard", "a", "b", "--layout", layout, code=2).stderr


def test_tp_without_rules_that_fit_is_refused_and_data_parallelism_needs_none(bench):
    save_file({"w": counting(5, 2)}, bench.source)
    assert (
        "needs --rules"
        in run("reshard", bench.source, bench.dest, "--layout", "tp=2", code=1).stderr
    )
    run("reshard", bench.source, bench.dest, "--layout", "fsdp=2,dp=3,zero=3")
    assert inspected(bench.dest) == inspected(bench.source)


def test_per_rank_state_does_not_pass_for_that_of_the_new_world_size(bench):
    root = save(bench.source, [1], {"w": counting(4), "seen": ckpt.PerRank(3)})
    assert "stay those of 1 ranks" in run("reshard", root, bench.dest, "--layout", "fsdp=2").stdout
    found = report("inspect", bench.dest)
    assert (found["world_size"], found["tensors"]["w"]["pieces"]) == (1, 2)
    done = run("reshard", root, bench.ranks, "--layout", "fsdp=2", "--to", "torch", code=1)
    assert "'seen' is per-rank state of 1 ranks" in done.stderr


def test_the_rules_in_the_manual_cut_as_it_says(bench):
    page = (Path(__file__).parents[2] / "docs/layouts.md").read_text()
    rules = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    shapes = {"q.weight": (8, 1), "k.weight": (2, 1), "v.weight": (2, 1), "out.weight": (1, 8)}
    tensors = {
        f"layers.{layer}.{name}": counting(*shape, start=100 * layer + 10 * kind)
        for layer in range(4)
        for kind, (name, shape) in enumerate(shapes.items())
    }
    bench.reshard(tensors, "tp=1,pp=2", rules)
    fused = load_file(bench.dest / "mp_rank_00_001/model.pt")["layers.0.qkv.weight"]
    assert (fused.flatten() - 200).tolist() == [0, 1, 2, 3, 10, 20, 4, 5, 6, 7, 11, 21]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        ([["l.0.w", "l.1.w"], ["l.2.w", "l.3.w"]], "pp=2"),
        ([["e.0.w", "d.0.w", "d.1.w"], ["e.0.w", "d.0.w", "d.1.w"]], "pp=2"),
        ([["l.0.x.0", "l.1.x.0", "l.1.x.1"]] * 2, "ep=2"),
    ],
)
def test_renumbering_that_would_leave_gaps_is_refused(bench, ranks, layout):
    rules = rule("{l,e,d}.{layer}.w") + rule("l.{layer}.x.{expert}")
    states = [dict.fromkeys(names, counting(2)) for names in ranks]
    assert "renumber = false" in bench.join(states, layout, rules, code=1)


def test_ranks_of_one_interleaved_group_take_runs_of_it(bench):
    rules = rule("qkv", tp=0, parts=[2, 1, 1], groups=2, interleave=True)
    ranks = bench.cut({"qkv": counting(8)}, "tp=4", rules)
    assert [own["qkv"].tolist() for own in ranks] == [[0, 1], [4, 6], [2, 3], [5, 7]]
    assert bench.join(ranks, "tp=4", rules, "--force")["qkv"].equal(counting(8))


def test_rows_beyond_what_padding_explains_are_not_dropped(bench):
    error = bench.join([{"w": counting(12)}] * 2, "tp=2", rule("w", tp=0, pad=1, size=10), code=1)
    assert "a length of 24, which is more than its size of 10" in error


def test_positions_are_not_taken_from_the_order_of_a_safetensors_file(bench):
    torch.save(trained(sgd, counting(4), counting(4), named=False), bench.source)
    run("convert", bench.source, bench.ranks, "--to", "safetensors")
    given = ["--layout", "tp=2", "--rules", bench.rules('positions = "model"\n' + rule("w", tp=0))]
    assert "only by position" in run("reshard", bench.ranks, bench.dest, *given, code=1).stderr
    run("reshard", bench.source, bench.dest, *given)


def test_state_that_misses_the_rule_of_its_weight_is_refused(bench):
    tensors = {"model.w": counting(4), "optim.state.w.m": counting(4)}
    rules = 'otherwise = "replicated"\n' + rule("model.w", tp=0)
    assert "it follows 'model.w'" in bench.reshard(tensors, "tp=2", rules, code=1).stderr


def test_one_rank_s_file_does_not_pass_for_the_joined_whole(bench):
    save_file({"w": counting(2)}, bench.source)
    given = ["--from", "tp=2", "--rules", bench.rules(rule("w", tp=0))]
    assert "nothing to join" in run("convert", bench.source, bench.dest, *given, code=1).stderr
    assert "needs --rules" in run("inspect", bench.source, "--from", "fsdp=2", code=1).stderr


def test_what_is_left_out_needs_no_rule_and_may_differ(bench):
    ranks = [{name: counting(2, start=r) for name in ("w", "rng", "loss")} for r in range(2)]
    joined = bench.join(ranks, "tp=2", rule("w", tp=0) + rule("loss"), "--select", "w")
    assert {name: x.tolist() for name, x in joined.items()} == {"w": [0, 1, 1, 2]}


def test_the_last_stage_of_a_tied_llama_gets_the_embedding(bench):
    tensors = {"embed_tokens.weight": counting(4, 2)}
    for tied in (0, 1):
        given = ["--set", f"tie_word_embeddings={tied}", "--force"]
        assert len(bench.cut(tensors, "pp=2", 'extends = "llama"', *given)[1]) == tied


def test_a_source_in_the_staging_folder_is_not_cleared_away(bench):
    source = bench.folder / ".out.partial/replaced"
    source.parent.mkdir()
    save_file({"w": counting(2)}, source)
    assert "holds files of the source" in run("convert", source, bench.dest, code=1).stderr
    assert source.exists()


def test_a_file_s_rules_outrank_those_of_the_preset_that_it_extends(bench):
    tensors = {f"layers.0.mlp.{name}_proj.weight": counting(4, 2) for name in ("up", "gate")}
    rules = 'extends = "llama"\n' + rule("layers.{layer}.mlp.up_proj.weight", tp=1)
    own = bench.cut(tensors, "tp=2", rules)[0]
    assert [own[name].shape for name in tensors] == [(4, 1), (2, 2)]
