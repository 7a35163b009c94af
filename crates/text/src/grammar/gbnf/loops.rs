//! Rules that end with themselves, as loops. An Earley parser would keep each call open, and a loop may be regular.

use super::Expr;

pub fn replace_tail_calls(bodies: &mut [Expr]) {
    for (rule, body) in bodies.iter_mut().enumerate() {
        if let (Some(lap), Some(exit)) = split_tail_calls(body, rule) {
            *body = Expr::Sequence(vec![lap.repeated(0, Expr::UNBOUNDED), exit]);
        }
    }
}

/// What comes before `rule` where `expr` ends with it, and the other ways to match `expr`.
fn split_tail_calls(expr: &Expr, rule: usize) -> (Option<Expr>, Option<Expr>) {
    match expr {
        Expr::Rule(called) if *called == rule => (Some(Expr::EMPTY), None),
        Expr::Repeat(part, 0, 1) => {
            let (lap, exit) = split_tail_calls(part, rule);
            (lap, Some(exit.map_or(Expr::EMPTY, |exit| exit.repeated(0, 1))))
        }
        Expr::Sequence(items) => {
            let (last, before) = items.split_last().expect("a sequence has items");
            let (lap, exit) = split_tail_calls(last, rule);
            let after_others = |end| Expr::Sequence([before, &[end]].concat());
            (lap.map(after_others), exit.map(after_others))
        }
        Expr::AnyOf(options) => {
            let (laps, exits): (Vec<_>, Vec<_>) = options.iter().map(|option| split_tail_calls(option, rule)).unzip();
            let join = |options: Vec<Option<Expr>>| {
                let options = Vec::from_iter(options.into_iter().flatten());
                (!options.is_empty()).then(|| Expr::any_of(options))
            };
            (join(laps), join(exits))
        }
        _ => (None, Some(expr.clone())),
    }
}
