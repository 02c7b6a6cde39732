# shellcheck shell=bash
sqlite3 db 'pragma journal_mode = wal; create table t (n); insert into t select value from generate_series(1, 100000)'
sqlite3 db "pragma cache_size = 10; create index i on t (-n); vacuum; select sum(n), datetime(0, 'unixepoch', 'localtime') from t"
