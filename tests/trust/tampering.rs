//! A malicious middle host. An agent goes a → b → c and is parked on b, whose owner edits the spool.

use dago_tests::{Host, Lab, Ran, Run};

/// What b's owner has at hand. `trail` is the list of entries, and `save` signs from `first` on.
const TOOLS: &str = r#"
import glob, hashlib, json, os, subprocess, tarfile
folder, = glob.glob('b/spool/journeys/*')
record = json.load(open(folder + '/1.json'))
envelope = record['envelope']
trail = [json.loads(entry['text']) for entry in envelope['trail']]
tarfile.open(folder + '/1.out.tar').extractall('home')
run = lambda command, text='': subprocess.run(command, shell=True, input=text, text=True, check=True, stdout=-1).stdout
sha = lambda data: hashlib.sha256(data).hexdigest()
read = lambda name: open('home/' + name, 'rb').read()
extent = lambda data: {'bytes': len(data), 'digest': sha(data)}

def save(first, key='b/keys/host'):
    run(f'tar -cf {folder}/1.out.tar -C home .')
    files = {name: run(f'b3sum home/{name}').split()[0] for name in sorted(os.listdir('home'))}
    trail[-1].update(files=sha(json.dumps(files, separators=',:').encode()), result=extent(read('agent.result')))
    del envelope['trail'][first:]
    for entry in trail[first:]:
        entry['key'] = run(f'ssh-keygen -lf {key}').split()[1]
        if envelope['trail']:
            entry['previous'] = sha(envelope['trail'][-1]['text'].encode())
        text = json.dumps(entry)
        envelope['trail'].append({'text': text, 'signature': run(f'ssh-keygen -qY sign -n dago-trail -f {key}', text)})
    record['checksums'] = {'departure': {'bytes': 0, 'digest': run('b3sum').split()[0]}}
    json.dump(record, open(folder + '/1.json', 'w'))
"#;

/// Returns what `dago wait` and `dago verify` did.
fn after(tampering: &str) -> (Ran, Ran) {
    let lab = Lab::new();
    let (a, mut b, mut c) = (lab.host("a", ""), lab.host("b", ""), lab.build_host("c").down());
    let line = |host: &Host| host.dago(&["host", "key"]).ok().stdout;
    lab.write(
        "sender/host_keys",
        format!("# ours\r\n{}{}c,c.lab {}", line(&a), line(&b), line(&c)),
    );
    lab.write("agent/agent.data", "visits=0");
    lab.write("agent/helper.js", "");
    lab.agent(
        "agent",
        "result from $DAGO_HOST; case $DAGO_HOST in a) go b;; b) go --wait 1h c;; esac",
    );
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    a.await_state(&id, "parked");
    b.crash();
    lab.command("python3").args(["-c", &format!("{TOOLS}\n{tampering}")]).run().ok();
    b.start();
    c.start();
    (lab.dago(&["wait", &id]), lab.dago(&["verify", &id]))
}

#[test]
fn a_host_that_changes_nothing_is_verified() {
    let (wait, verify) = after("save(1)");
    wait.ok().prints("from a\nfrom b\nfrom c\n").never_says("not checked");
    verify.ok().says("2    c     verified").says("with the code that SHA256:");
}

#[test]
fn changed_code_is_refused_by_the_next_host_and_named() {
    let (wait, verify) = after("run('echo result forged >home/agent.code'); save(1)");
    wait.refuses("c refused: agent.code is not as it was signed").never_says("forged");
    verify.exits(1).says("altered at b").says("agent.code is not as it was signed");
}

#[test]
fn a_planted_module_is_refused() {
    let (wait, _) = after("run('touch home/json.py'); save(1)");
    wait.refuses("json.py is not signed, and could be taken for code");
}

#[test]
fn another_command_is_refused() {
    let (wait, verify) = after("envelope['command'] = ['echo', 'forged']; save(1)");
    wait.refuses("not those that were signed").never_says("forged");
    verify.refuses("not those that were signed");
}

#[test]
fn an_earlier_result_that_is_dropped_names_the_host() {
    let (wait, verify) = after("run('sed -i 1d home/agent.result'); save(1)");
    wait.refuses("the trail was altered at b, hop 1");
    verify.exits(1).says("altered at b, hop 1").says("earlier results were changed here");
}

#[test]
fn a_reordered_trail_is_caught() {
    let (wait, verify) = after("envelope['trail'].reverse(); save(2)");
    wait.refuses("the trail is broken");
    verify.exits(1).says("changed, dropped or reordered");
}

#[test]
fn a_dropped_visit_is_caught() {
    let shorten =
        "trail[1]['previous'] = trail[0]['previous']; del trail[0]; envelope['hop'] = 0; save(0)
ticket, = glob.glob('b/spool/tickets/*'); os.rename(ticket, ticket.replace('.1.', '.0.'))
for part in ['json', 'saved', 'out.tar', 'log']: os.rename(f'{folder}/1.{part}', f'{folder}/0.{part}')";
    let (wait, verify) = after(shorten);
    wait.refuses("whose entry is missing");
    verify.exits(1).says("the agent was sent to a, whose entry is missing");
}

#[test]
fn a_whole_chain_that_is_signed_anew_is_caught() {
    let forge = "run('sed -i \"s/from a/from A/\" home/agent.result'); trail[0]['result'] = extent(b'from A\\n')";
    let (wait, verify) = after(&format!("{forge}; save(0)"));
    wait.refuses("this entry was signed by b");
    verify.exits(1).says("this entry was signed by b");
    let (_, verify) = after(&format!(
        "{forge}; run('ssh-keygen -qN \"\" -t ed25519 -f fresh'); save(0, 'fresh')"
    ));
    verify.exits(1).says("unverified at a, hop 0").says("its key is not in your list");
}

#[test]
fn a_result_that_was_forged_only_on_the_way_back_is_caught() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.write("sender/host_keys", host.dago(&["host", "key"]).stdout);
    lab.agent("agent", "result $((6 * 7)) apples");
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    lab.dago(&["wait", &id]).ok();
    lab.dago(&["verify", &id]).ok();
    let edit =
        |change: &str| lab.bash(&format!("sed -i '{change}' a/spool/journeys/*/0.out.tar")).ok();
    // A checksum stops only accidents.
    let unchecked = "import glob, json, os; path, = glob.glob('a/spool/journeys/*/0.json')
record = json.load(open(path)); record['checksums']['departure'] = {'bytes': 0, 'digest': os.popen('b3sum /dev/null').read()[:64]}
json.dump(record, open(path, 'w'))";
    lab.command("python3").args(["-c", unchecked]).run().ok();
    edit("s/42 apples/13 apples/");
    lab.dago(&["wait", &id]).refuses("the trail was altered").prints("13 apples\n");
    edit("s/13 apples/42 apples/");
    lab.dago(&["verify", &id]).exits(1).says("the result that you were shown differs");
}
