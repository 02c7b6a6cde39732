//! How an interpreter is started.

use dago_tests::Lab;

use crate::sh;

#[test]
fn node_runs_both_kinds_of_module_by_their_endings() {
    let lab = Lab::new();
    let module = "import os from 'os'; console.log(await os.type())";
    let common = "console.log(require.main === module && require('os').type())";
    for (name, code) in [
        ("a.mjs", module),
        ("b.mjs", "#!/usr/bin/env node\nconsole.log(this ?? 'Linux')"),
        ("a.cjs", common),
        ("a.js", common),
    ] {
        lab.write(name, code);
        lab.dago_run(&[name]).ok().prints("Linux\n");
    }
}

#[test]
fn an_es_module_imports_its_neighbours_and_nothing_more_travels() {
    let lab = Lab::new();
    lab.write(
        "a/agent.code",
        "#!/usr/bin/env node\nimport { word } from './near.js'; console.log(word)",
    );
    lab.write("a/near.js", "export const word = 'near'");
    lab.write("a/package.json", r#"{"type": "module"}"#);
    lab.dago_run(&["--save", "saved.tar", "a"]).ok().prints("near\n").never_says("left behind");
    sh(&lab, "tar -tf saved.tar").says("near.js").never_says(".agent.");
}

#[test]
fn quotes_hold_words_together_after_env_s() {
    let lab = Lab::new();
    for code in [
        "#!/usr/bin/env -S bash -c \"echo a b\"\n",
        "#!/usr/bin/env -S A='a b' bash\necho \"$A\"\n",
        r#"#!/usr/bin/env -S perl -le "print \"a\_b\"""#,
    ] {
        lab.write("script", code);
        lab.dago_run(&["script"]).ok().prints("a b\n");
    }
}
