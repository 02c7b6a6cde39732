use dago_tests::Lab;

use crate::{PYTHON, SHELL};

#[test]
fn requests_get_the_answers_that_the_manual_gives() {
    let body = r"for request in 'getdata\0a' 'setdata\0a\0' 'getdata\0a' 'setarray\0a' 'getdata\0a' \
        'setarray\0a\0x\0' 'getdata\0a' 'result\0r\0s' '' 'getdata' 'setdata\0a\0b\0c' 'fly\0b'; do
        printf $request'' | /dago/dago-shim ask; echo
    done";
    let unknown = "-unknown request, or the wrong number of fields\n".repeat(4);
    let answers = format!("+unset\n+\n+text\0\n+\n+array\n+\n+array\0x\0\n+\n{unknown}r\0s");
    SHELL.run(&Lab::new(), &[], body).ok().prints(&answers);
}

#[test]
fn a_request_that_is_too_long_is_told_so_and_changes_nothing() {
    let body = "dago.setdata('a', 'old')
try: dago.setdata('a', 'x' * 20_000_000)
except dago.Error as why: print(why, dago.getdata('a'))";
    PYTHON.run(&Lab::new(), &[], body).ok().prints("setdata: a request may be 16MiB at most old\n");
}

#[test]
fn jumbled_requests_are_each_answered() {
    let body = r#"import random
random.seed(1)
verbs = ["setdata", "setarray", "getdata", "result", "go", "mail_result", ""]
fields = ["a", "", "PATH", "1m", "-x", "a@b", "'", b"\xff\n", "y" * 400]
answered = 0
for _ in range(300):
    try: dago.ask(random.choice(verbs), *random.choices(fields, k=random.randrange(4)))
    except dago.Error as why: assert "no answer" not in str(why)
    answered += 1
print(answered, "answered")"#;
    PYTHON.run(&Lab::new(), &[], body).ok().says("300 answered");
}
