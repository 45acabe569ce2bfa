//! Timelines and profiles.

use ebbtide::{Error, Phase, ProfileRow, Result, Timeline, prelude::*, scope};
use ebbtide_testing::{Case, cases};
use serde_json::{Value, json};

use crate::support::{UNIT, backward_from_ones, chain, input, op_by_op, random};

pub fn cases() -> Vec<Case> {
    cases![
        a_timeline_as_json,
        a_chart_keeps_a_hostile_title_as_text,
        a_profile_counts_launches_work_and_waits,
        a_failed_or_nested_recording_spoils_no_later_one,
    ]
}

/// Three ops that overwrite nothing, the seed of backward, three replays and three rules.
fn step(x: &Tensor) -> Result<()> {
    op_by_op(x.device());
    backward_from_ones(scope("chain", || chain(x.clone(), &[1, 3], &|x| x.clone().tanh()))).map(drop)
}

fn timeline(device: &Device) -> Timeline {
    let x = input(device).tracked();
    device.timeline(|| step(&x)).unwrap().1
}

fn a_timeline_as_json(device: &Device) {
    for (device, predicted) in [(device, false), (&Device::dry(), true)] {
        let json: Value = serde_json::from_str(&timeline(device).to_json()).unwrap();
        assert_eq!([&json["format_version"], &json["predicted"]], [&json!(1), &json!(predicted)]);
        assert_eq!(json["device"], device.name());
        let points = json["points"].as_array().unwrap();
        let column =
            |pointer: &str| Value::from_iter(points.iter().map(|point| point.pointer(pointer).unwrap().clone()));
        let phases = [&["forward"; 4][..], &["recompute"; 3], &["backward"; 3]].concat();
        assert_eq!(column("/phase"), json!(phases));
        let saved = [0, 0, 0, 0, 0, 1, 2, 2, 1, 0].map(|units| units * UNIT);
        assert_eq!(column("/categories/saved_activations"), json!(saved));
        assert_eq!(column("/reserved"), json!(vec![2 << 20; 10]));
        assert_eq!(points.iter().filter(|point| point["name"] == "chain").count(), 9);
        assert!(points.iter().map(|point| point["ms"].as_f64().unwrap()).is_sorted());
        assert_eq!(json["at_peak"]["stats"]["allocated"], 5 * UNIT);
    }
}

fn a_chart_keeps_a_hostile_title_as_text(device: &Device) {
    let (timeline, ((), empty)) = (timeline(device), device.timeline(|| Ok(())).unwrap());
    let chart = |title| Timeline::chart(&[(title, &timeline), ("empty", &empty)]);
    let (plain, hostile) = (chart("plain"), chart("</text><script>a & b</script>\0\u{1b}\u{ffff}]]>"));
    assert!(hostile.contains("&lt;/text&gt;&lt;script&gt;a &amp; b&lt;/script&gt;   ]]&gt;"), "{hostile}");
    assert_eq!(hostile.matches('<').count(), plain.matches('<').count());
    assert_eq!(plain.matches("<polygon").count(), 2 * 7);
    assert!(plain.contains("peak 20.00 KiB allocated") && plain.contains("saved activations"));
    for chart in [plain, Timeline::chart(&[("empty", &empty)]), Timeline::chart(&[])] {
        assert!(chart.starts_with("<svg") && !chart.contains("NaN") && !chart.contains("inf"), "{chart}");
    }
}

fn a_profile_counts_launches_work_and_waits(device: &Device) {
    let (x, left) = (input(device).tracked(), random([8, 16], 1, device));
    let work = || {
        step(&x)?;
        scope("product", || left.clone().matmul(random([16, 32], 2, device))).to_vec::<f32>()?;
        device.sync()
    };
    let ((), profile) = device.profile(work).unwrap();
    assert_eq!((profile.launches, profile.host_waits, profile.moved), (12, 2, Bytes(0)));
    let counts = |name: &str, phase: Phase| {
        let row = profile.by_module.iter().find(|row| row.name == name && row.phase == phase).unwrap();
        (row.launches, row.bytes.0, row.operations)
    };
    assert_eq!(counts("chain", Phase::Recompute), (3, 3 * 2 * UNIT, 0));
    // An upload of the right operand, and the product.
    assert_eq!(counts("product", Phase::Forward), (2, 4 * (8 * 16 + 2 * 16 * 32 + 8 * 32), 2 * 8 * 16 * 32));
    assert_eq!([Phase::Forward, Phase::Backward].map(|phase| counts("chain", phase).0), [3, 3]);
    for rows in [&profile.by_op, &profile.by_module] {
        assert_eq!(rows.iter().map(|row| row.launches).sum::<usize>(), 12);
        assert!(rows.is_sorted_by(|a: &ProfileRow, b| a.ms >= b.ms));
    }
    assert!(0.0 < profile.busy_ms && profile.busy_ms <= profile.wall_ms);
    assert!(profile.to_string().contains("in 12 launches"));
}

fn a_failed_or_nested_recording_spoils_no_later_one(device: &Device) {
    let x = input(device).tracked();
    assert!(matches!(device.timeline(|| step(&x).and(Err::<(), _>(Error::NoData))), Err(Error::NoData)));
    let outer = device.profile(|| {
        assert!(matches!(device.timeline(|| Ok(())), Err(Error::Invalid(_))));
        step(&x)
    });
    assert_eq!(outer.unwrap().1.launches, 10);
    assert!(matches!(Device::dry().profile(|| Ok(())), Err(Error::Invalid(_))));
}
