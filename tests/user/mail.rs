//! Mail, through msmtp as sendmail and a mail server on loopback.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use dago_tests::{Host, Lab, eventually, until};

#[derive(Default)]
struct Server {
    is_busy: AtomicBool,
    /// Each conversation that ended in a message: all that the client said.
    mails: Mutex<Vec<String>>,
}

impl Server {
    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        if self.is_busy.load(SeqCst) {
            return stream.write_all(b"421 busy\r\n");
        }
        stream.write_all(b"220 ready\r\n")?;
        let (mut heard, mut in_message) = (String::new(), false);
        for line in BufReader::new(stream).lines() {
            let line = line?;
            heard += &format!("{line}\n");
            if line == "." {
                self.mails.lock().unwrap().push(std::mem::take(&mut heard));
            } else if in_message {
                continue;
            }
            in_message = line == "DATA";
            stream.write_all(if in_message { b"354 go on\r\n" } else { b"250 ok\r\n" })?;
        }
        Ok(())
    }

    fn mails(&self) -> Vec<String> {
        self.mails.lock().unwrap().clone()
    }

    fn first_mail(&self) -> String {
        eventually("a mail came", || self.mails().first().cloned())
    }
}

fn host_with_mail(lab: &Lab) -> (Host<'_>, Arc<Server>) {
    let (listener, server) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Server::default()));
    let (port, serving) = (listener.local_addr().unwrap().port(), server.clone());
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(serving.converse(&stream)))
    });
    let msmtp = format!(
        "#!/bin/sh\nexec msmtp --host=127.0.0.1 --port={port} --from=dago@penne.example \"$@\""
    );
    let settings = format!("sendmail = '{}'", lab.write("sendmail", msmtp).display());
    lab.bash("chmod +x sendmail").ok();
    (lab.build_host("penne").settings(&settings).tier("mail = ['*@example.org']").start(), server)
}

#[test]
fn mail_result_ends_the_journey_and_mails_the_result() {
    let lab = Lab::new();
    let (host, server) = host_with_mail(&lab);
    lab.write("a/agent.contact", "ada@example.org\n");
    let code = "result .; result Bcc: eve@example.net; result último; mail_result; echo returned";
    host.feed("run", lab.agent("a", code)).ok().never_says("returned");
    let mail = server.first_mail();
    assert!(
        mail.contains("RCPT TO:<ada@example.org>") && mail.matches("RCPT").count() == 1,
        "{mail}"
    );
    assert!(mail.contains("\n\n..\nBcc: eve@example.net\n=C3=BAltimo\n"), "{mail}");
}

#[test]
fn mail_goes_only_to_addresses_that_the_tier_allows() {
    let lab = Lab::new();
    let (host, server) = host_with_mail(&lab);
    lab.write("a/agent.contact", "eve@example.net");
    let code = r"mail_result || mail_result $'ada@example.org\nBcc: eve@example.net' || mail_result eve@example.net,ada@example.org";
    host.feed("run", lab.agent("a", code))
        .exits(1)
        .says("does not allow mail to eve@example.net")
        .says("not one e-mail address");
    until("the visit retired", || host.spool("tickets").is_empty());
    assert!(server.mails().is_empty());
    host.submit("mail_result bob@example.org");
    assert!(server.first_mail().contains("RCPT TO:<bob@example.org>"));
}

#[test]
fn a_failure_is_mailed_to_the_contact() {
    let lab = Lab::new();
    let (host, server) = host_with_mail(&lab);
    lab.write("a/agent.contact", "ada@example.org");
    lab.write("a/agent.toml", r#"name = "x\nBcc: eve@example.net""#);
    host.feed("run", lab.agent("a", "result all well")).ok();
    host.feed("run", lab.agent("a", "result so far; exit 3")).exits(3);
    let mail = server.first_mail();
    assert!(
        mail.contains("failed on penne: exit 3\n")
            && mail.contains("so far")
            && !mail.contains("\nBcc"),
        "{mail}"
    );
}

#[test]
fn mail_that_can_not_go_out_waits_even_through_a_crash() {
    let lab = Lab::new();
    let (mut host, server) = host_with_mail(&lab);
    server.is_busy.store(true, SeqCst);
    let id = host.submit("result late; mail_result ada@example.org");
    host.await_state(&id, "ended");
    host.ssh(&format!("status {id}")).says("the mail to ada@example.org has not gone out yet");
    host.crash();
    server.is_busy.store(false, SeqCst);
    host.recover();
    assert!(server.first_mail().contains("late"));
    until("the visit retired", || host.spool("tickets").is_empty());
    assert_eq!(server.mails().len(), 1);
}

#[test]
fn only_the_last_words_of_a_failing_sendmail_are_kept() {
    let lab = Lab::new();
    let (host, _server) = host_with_mail(&lab);
    lab.write(
        "sendmail",
        "#!/bin/sh\nexec >&2; yes noise | head -n 500000; echo the cause; exit 1",
    );
    lab.bash("chmod +x sendmail").ok();
    host.submit("mail_result ada@example.org");
    until("the cause was noted", || lab.read("penne/spool/errors.log").contains("the cause"));
    assert!(lab.read("penne/spool/errors.log").len() < 2000);
}
