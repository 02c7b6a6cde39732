//! The engine: one event in, a verdict out. Live agents, `simulate` and the search all run on it.

use anyhow::Result;

use super::condition::Facts;
use super::mechanism::{Action, Fate};
use super::rules::Watcher;
use super::{Event, Rules, State};

/// More invocations than this for one event count as a loop.
const MAX_INVOCATIONS: usize = 1000;

/// What the engine reads and acts on. Rules go by their index, for [`Rules::name`].
pub trait World {
    /// In milliseconds.
    fn now(&self) -> u64;

    fn variable(&mut self, name: &str) -> Option<String>;

    /// Carries out what `by` has invoked, and what `state` already holds to have happened.
    /// `stands_in` says that it takes the place of the agent's own event.
    fn perform(
        &mut self,
        by: usize,
        event: &Event,
        stands_in: bool,
        state: &mut State,
    ) -> Result<()>;

    fn note(&mut self, _step: Step) {}

    /// Settles a rule's `when` without looking at it.
    fn assume(&mut self, _rule: usize) -> Option<bool> {
        None
    }
}

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Invoked { by: usize, event: &'a Event },
    Stopped { by: usize, event: &'a Event, invoker: Option<usize>, how: Stop },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    Return,
    Dispatch,
    Halt,
    /// The rule would act while its own actions are still under way.
    Loop,
}

#[derive(Debug)]
pub enum Verdict {
    Proceed,
    Denied {
        by: usize,
    },
    /// Something else has been done in its place.
    Replaced {
        by: usize,
    },
    Halt {
        by: usize,
    },
    Loop {
        by: usize,
    },
    /// An action could not be done, so the event may not go ahead.
    Failed {
        by: usize,
        why: anyhow::Error,
    },
}

impl Rules {
    /// Decides on an event of the agent's. If it may proceed, `state` has it as having happened.
    pub fn judge(&self, state: &mut State, event: &Event, world: &mut dyn World) -> Verdict {
        let mut turn = Turn { rules: self, state, world, acting: Vec::new(), invocations: 0 };
        turn.process(event, false)
    }
}

struct Turn<'a> {
    rules: &'a Rules,
    state: &'a mut State,
    world: &'a mut dyn World,
    /// The rules whose actions are under way. The last invoked the event at hand.
    acting: Vec<usize>,
    invocations: usize,
}

impl Turn<'_> {
    fn process(&mut self, event: &Event, stands_in: bool) -> Verdict {
        let (rules, invoker) = (self.rules, self.acting.last().copied());
        let watchers = rules.symbol(event).map_or(&[][..], |symbol| &rules.watchers[symbol]);
        let fate = |one: &Watcher| rules.overrides.get(&(invoker?, one.rule)).copied();
        let mut done = Vec::new();
        // An invocation changes the state, so those that had let the event pass judge it again.
        while let Some(acts) = watchers
            .iter()
            .find(|one| fate(one).is_none() && !done.contains(&one.rule) && self.fires(one, event))
        {
            done.push(acts.rule);
            match self.act(acts.rule, event, stands_in || invoker.is_none()) {
                Verdict::Proceed => {}
                verdict => return verdict,
            }
        }
        for watcher in watchers.iter().filter(|one| fate(one) != Some(Fate::Keep)) {
            self.follow(watcher, event);
        }
        let Some(by) = invoker else { return Verdict::Proceed };
        match self.world.perform(by, event, stands_in, self.state) {
            Ok(()) => Verdict::Proceed,
            Err(why) => Verdict::Failed { by, why },
        }
    }

    fn fires(&mut self, watcher: &Watcher, event: &Event) -> bool {
        let (index, rule) = (watcher.rule, &self.rules.rules[watcher.rule]);
        let place = usize::from(self.state.places[index]);
        let is_due = match (&rule.on, watcher.letter) {
            (Some(_), _) => watcher.judges && rule.automaton.accepts[place],
            (None, letter) => letter.is_some_and(|at| rule.automaton.next[place][at].is_none()),
        };
        let Some(when) = rule.when.as_ref().filter(|_| is_due) else { return is_due };
        self.world.assume(index).unwrap_or_else(|| {
            let now = self.world.now();
            let count = &|at| self.state.count((index, at), &rule.counters[at], now);
            let variable = &mut |name: &str| self.world.variable(name);
            // An agent must not get past a rule with an argument that is no number.
            when.holds(&mut Facts { event, variable, count }).unwrap_or(true)
        })
    }

    /// `is_agents` says that `event` is the agent's own, or stands in for it.
    fn act(&mut self, by: usize, event: &Event, is_agents: bool) -> Verdict {
        let (rules, invoker) = (self.rules, self.acting.last().copied());
        let stopped = |how| Step::Stopped { by, event, invoker, how };
        let invokes = rules.rules[by].invoked().next().is_some();
        if invokes && (self.acting.contains(&by) || self.invocations > MAX_INVOCATIONS) {
            self.world.note(stopped(Stop::Loop));
            return Verdict::Loop { by };
        }
        for (&(_, overridden), fate) in rules.overrides.range((by, 0)..(by + 1, 0)) {
            if invokes && *fate == Fate::Reset {
                self.state.reset(overridden);
            }
        }
        for action in &rules.rules[by].actions {
            match action {
                Action::Continue => {}
                Action::Invoke(other) => match self.invoke(by, other, false) {
                    Verdict::Proceed | Verdict::Denied { .. } | Verdict::Replaced { .. } => {}
                    verdict => return verdict,
                },
                Action::Return => {
                    self.world.note(stopped(Stop::Return));
                    return Verdict::Denied { by };
                }
                Action::Halt => {
                    self.world.note(stopped(Stop::Halt));
                    return Verdict::Halt { by };
                }
                Action::Dispatch(other) => {
                    self.world.note(stopped(Stop::Dispatch));
                    let from = if other.arguments.is_empty() { event } else { other };
                    return match self.invoke(
                        by,
                        &Event::new(&other.name, &from.arguments),
                        is_agents,
                    ) {
                        Verdict::Proceed => Verdict::Replaced { by },
                        verdict => verdict,
                    };
                }
            }
        }
        Verdict::Proceed
    }

    fn invoke(&mut self, by: usize, event: &Event, stands_in: bool) -> Verdict {
        self.world.note(Step::Invoked { by, event });
        self.invocations += 1;
        self.acting.push(by);
        let verdict = self.process(event, stands_in);
        self.acting.pop();
        verdict
    }

    fn follow(&mut self, watcher: &Watcher, event: &Event) {
        let (index, rule) = (watcher.rule, &self.rules.rules[watcher.rule]);
        if watcher.resets {
            return self.state.reset(index);
        }
        let row = &rule.automaton.next[usize::from(self.state.places[index])];
        // An event that `expect` did not, and that went ahead all the same, leaves it where it was.
        if let Some(place) = watcher.letter.and_then(|letter| row[letter]) {
            self.state.set_place(index, place);
        }
        for &at in &watcher.counters {
            self.state.add((index, at), &rule.counters[at], event, self.world.now());
        }
    }
}
