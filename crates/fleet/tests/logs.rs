//! Logs in, rows out.

use std::io::{Cursor, Read, Write};
use std::time::Duration;

use fastrand::Rng;
use tokenmill_fleet::logs::{Findings, Logs};
use tokenmill_fleet::{COLUMNS, Stop, Table, Window};

/// Hands its bytes over in pieces of any size, as a pipe does.
struct Pipe(Cursor<Vec<u8>>, Rng);

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let longest = if self.1.bool() { 9 } else { 900 };
        let length = self.1.usize(1..longest).min(buffer.len());
        self.0.read(&mut buffer[..length])
    }
}

struct Outcome {
    rows: Vec<String>,
    findings: Vec<Findings>,
    warnings: Vec<String>,
}

impl Outcome {
    fn column(&self, name: &str) -> Vec<&str> {
        let at = COLUMNS.iter().position(|column| column.starts_with(name)).unwrap();
        self.rows.iter().map(|row| row.split(',').nth(at).unwrap()).collect()
    }
}

fn stats<T: AsRef<[u8]>>(window: u64, files: &[T]) -> Outcome {
    let (mut logs, mut csv) = (Logs::default(), Vec::new());
    let pipes = files.iter().map(|file| Pipe(Cursor::new(file.as_ref().to_vec()), Rng::with_seed(window)));
    let findings = pipes.map(|pipe| logs.read(pipe, &Stop::default()).unwrap()).collect();
    let warnings = logs.write(Window::new(Duration::from_secs(window)).unwrap(), &mut Table::new(&mut csv)).unwrap();
    Outcome { rows: String::from_utf8(csv).unwrap().lines().skip(1).map(str::to_owned).collect(), findings, warnings }
}

fn figures(generation: f64, running: u32) -> String {
    format!(
        "Avg prompt throughput: 0.1 tokens/s, Avg generation throughput: {generation:.1} tokens/s, Running: {running} \
         reqs, Waiting: 2 reqs, GPU KV cache usage: 0.3%, Prefix cache hit rate: 50.0%"
    )
}

fn line(prefix: &str, time: &str, generation: f64) -> String {
    format!("{prefix}INFO {time} [loggers.py:118] Engine 000: {}\n", figures(generation, 1))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn an_engine_counts_once_with_its_mean_rates_and_its_latest_state() {
    let log = [
        format!("(A pid=1, ip=10.0.0.1) INFO 06-08 20:44:44 [l.py:1] Engine 000: {}", figures(30.0, 5)),
        format!("(A pid=1, ip=10.0.0.1) INFO 06-08 20:44:40 [l.py:1] Engine 000: {}", figures(10.0, 9)),
        format!("(A pid=1, ip=10.0.0.1) INFO 06-08 20:44:41 [l.py:1] Engine 001: {}", figures(0.1, 1)),
        format!("(A pid=1, ip=10.0.0.2) INFO 06-08 20:44:42 [l.py:1] Engine 000: {}", figures(0.3, 3)),
        format!("(A pid=1, ip=10.0.0.2) INFO 06-08 20:45:00 [l.py:1] Engine 000: {}", figures(7.0, 0)),
    ];
    let expected = [
        "06-08 20:44:40,3,2,0.3,20.4,9,6,0.1,6.8,3.0,2.0,0.3,50.0,1,5,0.1,20.0",
        "06-08 20:45:00,1,1,0.1,7.0,0,2,0.1,7.0,0.0,2.0,0.3,50.0,0,0,7.0,7.0",
    ];
    assert_eq!(stats(5, &[log.join("\n")]).rows, expected);
    // With addresses, engines are known across files, and an overlap adds nothing.
    assert_eq!(stats(5, &[log[..3].join("\n"), log[1..].join("\n")]).rows, expected);
}

#[test]
fn every_wording_is_read() {
    let rates = "Avg prompt throughput: 1.5 tokens/s, Avg generation throughput: 2.5 tokens/s, Running: 3 reqs";
    let old = "Swapped: 9 reqs, Pending: 4 reqs, GPU KV cache usage: 5.5%, CPU KV cache usage: 9.0%";
    let new = "Waiting: 4 reqs, GPU KV cache usage: 5.5%, Prefix cache hit rate: 6.5%";
    let (time, iso) = ("INFO 01-25 11:26:54", "2026-01-25T11:26:54.123456Z");
    for (log, hit_rate) in [
        (format!("{time} llm_engine.py:706] {rates}, {old}"), ""),
        (format!("{time} metrics.py:455] {rates}, {old}.\n"), ""),
        (
            format!(
                "{time} m.py:1] {rates}, {old}.\nINFO 01-25 11:26:55 m.py:2] Prefix cache hit rate: GPU: 6.50%, CPU: 0%"
            ),
            "6.5",
        ),
        (format!("{time} [loggers.py:80] {rates}, {new}"), "6.5"),
        (format!("{time} [loggers.py:80] 4 Engines Aggregated: {rates}, {new}, MM cache hit rate: 9.0%"), "6.5"),
        (format!("{time} [l.py:1] Engine 000: {rates}, {new}, External prefix cache hit rate: 9.0%, Mode: x"), "6.5"),
        (format!("{time} [l.py:1] Engine 000: {rates}, Waiting: 4 reqs, CPU KV cache usage: 5.5%"), ""),
        (format!("{time} [l.py:1] {rates}, {}", new.replace("GPU", "Deferred: 1 reqs, Preemptions: 2, GPU")), "6.5"),
        (format!("{time} [l.py:1]\n  Engine 000: {rates},\n  {}", new.replace("KV cache", "KV\n  cache")), "6.5"),
        (format!("2026-01-25 11:26:54,963 - vllm - INFO - Engine 000: {rates}, {new}"), "6.5"),
        (format!(r#"{{"time":"{iso}","level":"INFO","pid":7,"message":"Engine 000: {rates}, {new}"}}"#), "6.5"),
        (format!(r#"{{"message": "Engine 000: {rates}, {new}", "time": "{iso}"}}"#), "6.5"),
    ] {
        let outcome = stats(5, &[&log]);
        assert_eq!(
            outcome.rows,
            [format!("01-25 11:26:50,1,1,1.5,2.5,3,4,1.5,2.5,3.0,4.0,5.5,{hit_rate},3,3,2.5,2.5")],
            "{log}"
        );
        assert_eq!(outcome.findings[0].warnings(), [""; 0], "{log}");
    }
}

/// Three workers, told apart by `prefix`, among other lines and across New Year.
fn fleet_log(prefix: impl Fn(usize) -> String) -> String {
    let times = ["12-31 23:59:51", "12-31 23:59:57", "01-01 00:00:00", "12-31 23:59:59", "01-01 00:00:08"];
    let lines = times.iter().enumerate().flat_map(|(step, time)| (0..3).map(move |worker| (step, time, worker)));
    lines
        .map(|(step, time, worker)| {
            let other = prefix((worker + step) % 3);
            format!("{other}INFO:     10.1.1.1:4036 - \"POST /v1/completions HTTP/1.1\" 200 OK\n")
                + &format!("{other}INFO {time} [llm.py:310] Tâches: ['generate'] 12.98it/s]\n").repeat(step % 2)
                + &line(&prefix(worker), time, (10 * step + worker) as f64)
        })
        .collect()
}

#[test]
fn a_json_log_has_the_engines_and_hosts_of_its_prefixes() {
    let record = |prefix: &str, pid: usize, time: &str| {
        let text = line("", time, 10.0);
        let message = text[text.find("Engine").unwrap()..].trim_end();
        format!(
            r#"{prefix}{{"time":"2026-{}Z","level":"INFO","pid":{pid},"pid_ns":0,"message":"{message}"}}"#,
            time.replace(' ', "T")
        )
    };
    let log = |write: &dyn Fn(usize, &str) -> String| {
        let times = ["01-25 11:26:51", "01-25 11:27:01"];
        String::from_iter(times.iter().flat_map(|time| [1, 2].map(|worker| write(worker, time) + "\n")))
    };
    for prefix in ["vllm-@  | ", "[pod/vllm-@/server] ", "node@: "] {
        let outcome = stats(10, &[log(&|worker, time| record(&prefix.replace('@', &worker.to_string()), 1, time))]);
        assert_eq!([outcome.column("n_engines"), outcome.column("unique_ips")], [["2"; 2]; 2], "{prefix}");
    }
    let docker = log(&|worker, time| format!(r#"{{"log":{:?},"stream":"stdout"}}"#, record("", worker, time)));
    assert_eq!(stats(10, &[docker]).column("n_engines"), ["2"; 2]);
}

#[test]
fn every_prefix_in_every_form_gives_the_same_rows() {
    let prefixes = [
        "(AsyncVLLMInferenceEngine pid=77, ip=10.0.0.@) ",
        "\x1b[36m(Actor pid=7@)\x1b[0m \x1b[1;36m(APIServer pid=1)\x1b[0;0m ",
        "[36m(Actor pid=7, ip=10.0.0.@)[0m ",
        "(APIServer pid=@) ",
        "vllm-@  | ",
        "\x1b[32mvllm-@  | \x1b[0m2026-03-01T10:00:00.123456789Z (APIServer pid=1) ",
        "[pod/vllm-@/server] ",
        "[rank@]:",
        "Mar  1 10:00:00 node@ vllm[812]: ",
        "node@: (APIServer pid=1) ",
        "[node@] ",
    ];
    type Form = fn(&str) -> Vec<u8>;
    fn each_line(log: &str, write: fn(usize, &str) -> String) -> Vec<u8> {
        log.lines().enumerate().flat_map(|(at, line)| write(at + 1, line).into_bytes()).collect()
    }
    fn utf16(log: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{feff}{log}").encode_utf16().flat_map(bytes).collect()
    }
    let forms: [(&str, Form); _] = [
        ("plain", |log| log.into()),
        ("BOM and CRLF", |log| format!("\u{feff}{}", log.replace('\n', "\r\n")).into()),
        ("CR", |log| log.replace('\n', "\r").into()),
        ("Latin-1", |log| log.chars().map(|c| c as u8).collect()),
        ("UTF-16", |log| utf16(log, u16::to_le_bytes)),
        ("UTF-16, big-endian, gzip", |log| gzip(&utf16(log, u16::to_be_bytes))),
        ("UTF-16, no mark", |log| utf16(log, u16::to_le_bytes)[2..].into()),
        ("UTF-16, big-endian, no mark, gzip", |log| gzip(&utf16(log, u16::to_be_bytes)[2..])),
        ("gzip, joined", |log| log.as_bytes().chunks(999).flat_map(gzip).collect()),
        ("numbered", |log| each_line(log, |number, line| format!("{number:4}\t{line}\n"))),
        ("numbered by grep", |log| each_line(log, |number, line| format!("{number}:{line}\n"))),
        ("numbered in a table", |log| each_line(log, |number, line| format!("| {number} | {line} |\n"))),
        ("numbered between lines", |log| each_line(log, |number, line| format!("{number}\n{line}\n"))),
        ("no-break spaces", |log| log.replace(' ', "\u{a0}").into()),
        ("breaks lost", |log| log.replace('\n', " ").into()),
    ];
    for prefix in prefixes {
        let log = fleet_log(|worker| prefix.replace('@', &worker.to_string()));
        let hosts = if prefix.contains("pid=@") || prefix.contains("pid=7@") { "1" } else { "3" };
        // A bare `name:` is only known by its place at the start of a line.
        for (form, write) in forms.iter().filter(|form| !(form.0 == "breaks lost" && prefix.starts_with("node"))) {
            let (outcome, case) = (stats(10, &[write(&log)]), format!("{prefix:?}, {form}"));
            assert_eq!(outcome.column("datetime"), ["12-31 23:59:50", "01-01 00:00:00"], "{case}");
            assert_eq!(outcome.column("n_engines"), ["3", "3"], "{case}");
            assert_eq!(outcome.column("unique_ips"), [hosts; 2], "{case}");
            assert_eq!(outcome.column("total_generation"), ["43.0", "93.0"], "{case}");
            let is_quiet = outcome.warnings.iter().all(|warning| warning.contains("far more often"));
            assert!(is_quiet && outcome.findings[0].warnings().is_empty(), "{case}");
        }
    }
}

#[test]
fn one_engine_stays_one_whatever_runs_into_its_lines() {
    let junk = [
        "12",
        "| 2026-03-01T10:00:07Z | ",
        "200 OK",
        "3.0it/s]",
        "['generate']",
        "a b: ",
        "(pid=9) done, and more of that line's words, at length. ",
    ];
    let lines = junk.iter().enumerate().map(|(at, junk)| line(junk, &format!("03-01 10:00:0{at}"), 4.0));
    let log: String = lines.collect();
    let docker = |line: &str| format!(r#"{{"log":"\u001b[32m{line}\n","time":"2026-09-09T09:09:09.1Z"}}"#) + "\n";
    for log in [log.clone(), log.replace('\n', ""), log.lines().map(docker).collect()] {
        let outcome = stats(10, &[&log]);
        assert_eq!(
            (outcome.column("datetime"), outcome.column("n_engines")),
            (vec!["03-01 10:00:00"], vec!["1"]),
            "{log}"
        );
        assert_eq!(outcome.findings[0].lines, 7);
    }
}

#[test]
fn files_are_separate_hosts_and_share_a_calendar_in_any_order() {
    let log = |times: &[&str]| times.iter().map(|time| line("(APIServer pid=1) ", time, 1.0)).collect::<String>();
    let (early, late) = (log(&["12-31 23:59:59", "01-01 00:00:01"]), log(&["01-01 00:00:02", "03-01 00:00:00"]));
    for files in [[&early, &late], [&late, &early]] {
        let outcome = stats(7, &files);
        assert_eq!(outcome.column("datetime"), ["12-31 23:59:54", "01-01 00:00:00", "03-01 00:00:00"]);
        assert_eq!([outcome.column("n_engines"), outcome.column("unique_ips")], [["1", "2", "1"]; 2]);
    }
}

#[test]
fn a_line_that_is_cut_anywhere_is_right_or_is_counted() {
    let (whole, next) = (line("", "06-12 06:27:40", 38.8), line("", "06-12 06:27:50", 59.9));
    let (start, optional) = (whole.find("Avg").unwrap(), whole.find(", Prefix").unwrap());
    for (cut, joint) in (start + "Avg".len()..whole.len() - 1)
        .flat_map(|cut| [(cut, "\n"), (cut, "")])
        .chain((start - 4..start + 3).map(|cut| (cut, "\n")))
    {
        let outcome = stats(1, &[format!("first\n{}{joint}{next}", &whole[..cut])]);
        // Without its hit rate it is a whole line.
        let is_whole = cut == optional || (joint.is_empty() && (optional..optional + 3).contains(&cut));
        let expected: &[&str] = if is_whole { &["38.8", "59.9"] } else { &["59.9"] };
        assert_eq!(outcome.column("total_generation"), expected, "{}{joint}", &whole[..cut]);
        assert_eq!(outcome.findings[0].damaged, u64::from(!is_whole), "{}{joint}", &whole[..cut]);
        assert!(is_whole || outcome.findings[0].warnings()[0].contains("line 2: "));
    }
    for cut in "INFO 0".len()..optional {
        let outcome = stats(1, &[format!("{next}{}", &whole[cut..])]);
        assert_eq!((outcome.findings[0].lines, outcome.findings[0].damaged), (1, 1), "{}", &whole[cut..]);
    }
}

#[test]
fn garbled_figures_are_counted_with_their_line_numbers() {
    let good = line("", "06-12 06:27:40", 38.8);
    let changes = [
        ("38.8", "nan"),
        ("38.8", "-3.0"),
        ("38.8", "38,8"),
        ("1 reqs", "1.5 reqs"),
        ("0.3%", "300%"),
        ("06-12", "13-40"),
    ];
    let bad: String = changes.map(|(from, to)| good.replace(from, to)).concat();
    let outcome = stats(1, &["other\n".repeat(5000) + &bad + &good]);
    assert_eq!((outcome.rows.len(), outcome.findings[0].damaged), (1, 6));
    assert!(outcome.findings[0].warnings()[0].contains("line 5001: a figure is cut short or garbled\n  line 5002"));
    assert!(stats(1, &[bad]).findings[0].error().unwrap().contains("none of its statistics lines can be read"));
}

#[test]
fn random_damage_never_panics_and_loses_no_line_unseen() {
    let mut random = Rng::with_seed(8);
    let log = fleet_log(|worker| format!("\x1b[36mweb-{worker} | (A pid=7, ip=10.0.0.{worker})\x1b[0m ")).into_bytes();
    for _ in 0..200 {
        let mut log = log.clone();
        for _ in 0..20 {
            let at = random.usize(..log.len());
            log[at] = random.choice(*b"[]():|'-\x1b\xc2\n 0m").unwrap();
        }
        let findings = stats(5, &[log]).findings.remove(0);
        assert!(findings.lines + findings.damaged >= 15 && findings.lines <= 15, "{findings:?}");
    }
}

#[test]
fn what_users_write_in_prompts_is_not_statistics() {
    let (real, quoted) = (line("", "06-12 06:27:40", 1.0), line("", "06-12 06:27:41", 999.0));
    let padding = "word ".repeat(900);
    let quoted = quoted.trim();
    let texts = [
        format!("'it\\'s {padding}{quoted} prompt: '"),
        format!("\"it's {quoted}\""),
        format!(r"'\\\' {quoted} C:\\'"),
    ];
    for (text, name) in texts.iter().flat_map(|text| [(text, "prompt"), (text, "output")]) {
        let plain = format!("INFO 06-12 06:27:39 [l.py:4] Request 1: {name}: {text}, n=1");
        for logged in [format!("{plain}\n"), format!("{plain} "), format!("{{\"message\":{plain:?}}}\n")] {
            let outcome = stats(5, &[logged + &real]);
            assert_eq!(outcome.column("total_generation"), ["1.0"]);
            assert_eq!((outcome.findings[0].quoted, outcome.findings[0].damaged), (1, 0));
        }
    }
}

#[test]
fn totals_that_miss_engines_are_pointed_out() {
    let folded = line("", "06-12 06:27:40", 1.0).replace('\n', "\x1b[32m [repeated 7x across cluster]\x1b[0m\n");
    assert!(stats(5, &[folded]).findings[0].warnings()[0].contains("lower bounds. Run Ray with RAY_DEDUP_LOGS=0"));
    for wrapped in
        ["\n[repeated 7x across cluster]", " [repeated\n7x across cluster]", " [repeated 7x\nacross cluster]"]
    {
        assert_eq!(stats(5, &[line("", "06-12 06:27:40", 1.0).replace('\n', wrapped)]).findings[0].folded, 1);
    }
    let other = line("", "06-12 06:27:40", 1.0).replace('\n', " (A pid=1) Loading [repeated 7x across cluster]");
    assert_eq!(stats(5, &[other]).findings[0].folded, 0);

    let worker = |phase| (0..6).map(|step| line("", &format!("06-12 06:27:{step}{phase}"), 1.0)).collect::<String>();
    assert!(stats(5, &[worker(1), worker(7)]).warnings[0].ends_with("use --window 10s"));
    assert!(
        stats(10, &[worker(1), worker(7)]).warnings.is_empty() && stats(5, &[worker(1), worker(2)]).warnings.is_empty()
    );

    let unnamed = line("", "06-12 06:27:40", 1.0) + &line("", "06-12 06:27:40", 2.0);
    assert!(stats(5, &[unnamed]).warnings[0].contains("a file of its own"));
}

#[test]
fn a_cut_archive_gives_its_rows_and_an_error() {
    let log: String =
        (0..3600).map(|at| line("", &format!("06-12 06:{:02}:{:02}", at / 60, at % 60), at.into())).collect();
    let archive = gzip(log.as_bytes());
    let outcome = stats(1, &[&archive[..archive.len() / 2]]);
    assert!((1000..3000).contains(&outcome.rows.len()));
    assert!(outcome.findings[0].error().unwrap().starts_with("cannot read past its first"));
    assert!(stats(1, &[b"\x28\xb5\x2f\xfd...."]).findings[0].error().unwrap().contains("zstdcat"));
}

/// The engines and the warnings of a minute in which the prefixes take turns, `gap` seconds apart.
fn engines(prefixes: &[&str], gap: usize) -> (String, String) {
    let lines =
        prefixes.iter().enumerate().map(|(at, prefix)| line(prefix, &format!("06-12 06:27:{:02}", at * gap), 1.0));
    let outcome = stats(60, &[lines.collect::<String>()]);
    (outcome.column("n_engines").concat(), outcome.warnings.concat())
}

#[test]
fn what_sticks_to_a_prefix_makes_no_new_engine() {
    let ray = "(A pid=1, ip=10.0.0.1) ";
    let bar =
        format!("{ray}Processed prompts:  50%|#####     | 1/2 [00:01<00:01,  1.0it/s, est. speed input: 1 toks/s]");
    for (prefixes, warning) in [
        (["POST 200 OKvllm-1  | ", "vllm-1  | ", "cmpl-1.vllm-1  | "], "took `OKvllm-1` for `vllm-1`"),
        (["1vllm-1  | ", "3vllm-1  | ", "12vllm-1  | "], "for `vllm-1`"),
        (["1: ", "3: ", "12: "], "for a line number"),
        ([ray, &bar, &format!("{ray}\rLoading: 50%\r")], ""),
        (["", "Capturing: ", ""], ""),
    ] {
        let (count, said) = engines(&prefixes, 10);
        assert!(
            count == "1" && said.contains(warning) && said.is_empty() == warning.is_empty(),
            "{prefixes:?}: {said}"
        );
    }
}

#[test]
fn engines_are_told_apart_by_any_name_that_recurs() {
    for pair in [
        [" 1: ", "11: "],
        ["10.0.0.1: ", "10.0.0.2: "],
        ["[0] ", "[1] "],
        ["vllm-0 server ", "vllm-1 server "],
        ["llm-1 | ", "vllm-1 | "],
        ["7b-1 | ", "8b-1 | "],
        ["POST OK vllm-1 | ", "POST OK decode-vllm-1 | "],
    ] {
        assert_eq!(engines(&pair.repeat(3), 5), ("2".into(), String::new()), "{pair:?}");
    }
}

#[test]
fn a_doubtful_count_of_engines_is_pointed_out() {
    assert!(engines(&["<a> ", "<b> "].repeat(3), 5).1.contains("1 of 1 engines logged far more often"));
    assert!(engines(&["", "loading: ", ""], 10).1.contains("with and without a prefix"));
    assert!(engines(&["[a1] ", "[b2] ", "[c3] "], 10).1.contains("3 of 3 engines have only one line"));
}
