package store

import (
	"context"
	"fmt"
)

// migrations[i] takes the schema from version i to i+1. Add to the list, and never edit an entry.
var migrations = []string{`
CREATE TABLE counters (task INTEGER NOT NULL, serial INTEGER NOT NULL); -- the last of each given out
INSERT INTO counters VALUES (0, 0);

CREATE TABLE pipelines (digest INTEGER PRIMARY KEY, definition BLOB NOT NULL);

CREATE TABLE tasks (
	id       INTEGER PRIMARY KEY,
	batch    INTEGER NOT NULL, -- its serial, or 0
	label    BLOB,             -- the key of the submission, or the custom id of the line
	key_hash INTEGER NOT NULL, -- 0 if there is no key
	pipeline INTEGER NOT NULL,
	priority INTEGER NOT NULL,
	listener TEXT NOT NULL,
	outcome  TEXT NOT NULL,    -- empty until it ends; not kept for lines
	created  INTEGER NOT NULL, -- for a line, when its batch was
	ended    INTEGER NOT NULL,
	inputs   BLOB,
	params   BLOB
);
CREATE INDEX tasks_by_batch ON tasks (batch, id);
CREATE INDEX tasks_by_key ON tasks (key_hash) WHERE key_hash <> 0;
CREATE INDEX tasks_urgent ON tasks (ended) WHERE priority = 1000;

CREATE TABLE lanes (
	id          INTEGER PRIMARY KEY,
	batch       TEXT NOT NULL,
	pipeline    INTEGER NOT NULL,
	stage       INTEGER NOT NULL,
	priority    INTEGER NOT NULL,
	fingerprint TEXT NOT NULL,
	live        INTEGER NOT NULL, -- 1 if any subtask is unfinished
	waiting INTEGER NOT NULL, ready INTEGER NOT NULL, suspect INTEGER NOT NULL, running INTEGER NOT NULL,
	succeeded INTEGER NOT NULL, failed INTEGER NOT NULL, cancelled INTEGER NOT NULL, skipped INTEGER NOT NULL,
	UNIQUE (batch, pipeline, stage, priority)
);
CREATE INDEX lanes_live ON lanes (id) WHERE live = 1;

CREATE TABLE subtasks (
	id       INTEGER PRIMARY KEY,        -- task * 64 + stage
	lane     INTEGER NOT NULL,
	state    INTEGER NOT NULL,
	attempt  INTEGER NOT NULL DEFAULT 0, -- leases so far
	reported INTEGER NOT NULL DEFAULT 0, -- the last attempt whose result was stored
	used     INTEGER NOT NULL DEFAULT 0, -- attempts that count against the retries
	crashed  INTEGER NOT NULL DEFAULT 0, -- 1 if it is suspected, and 2 if it is pardoned
	worker   TEXT NOT NULL DEFAULT '',
	queued   INTEGER NOT NULL,
	started  INTEGER NOT NULL DEFAULT 0,
	deadline INTEGER NOT NULL DEFAULT 0, -- 0 unless it is running with a timeout
	ended    INTEGER NOT NULL DEFAULT 0,
	failure  BLOB,
	output   BLOB
);
CREATE INDEX subtasks_ready ON subtasks (lane, id) WHERE state = 1;
CREATE INDEX subtasks_suspect ON subtasks (lane, id) WHERE state = 2;
CREATE INDEX subtasks_running ON subtasks (worker) WHERE state = 3;
CREATE INDEX subtasks_pardoned ON subtasks (state) WHERE crashed = 2;
CREATE INDEX subtasks_timed ON subtasks (deadline) WHERE deadline > 0;

CREATE TABLE workers (
	id      TEXT PRIMARY KEY,
	epoch   INTEGER NOT NULL,
	beats   INTEGER NOT NULL,
	ordered TEXT NOT NULL,
	joined  INTEGER NOT NULL,
	seen    INTEGER NOT NULL,
	info    BLOB,
	status  BLOB
);

CREATE TABLE files (
	serial  INTEGER PRIMARY KEY,
	id      TEXT NOT NULL UNIQUE,
	name    BLOB,
	purpose TEXT NOT NULL,
	size    INTEGER NOT NULL,
	created INTEGER NOT NULL
);
CREATE TABLE task_files (file TEXT NOT NULL, task INTEGER NOT NULL, PRIMARY KEY (file, task));
CREATE TABLE expected_files (id TEXT PRIMARY KEY, since INTEGER NOT NULL); -- uploads whose bytes may have no record
CREATE TABLE garbage (name TEXT PRIMARY KEY); -- data that no row needs any more

CREATE TABLE batches (
	serial     INTEGER PRIMARY KEY,
	id         TEXT NOT NULL UNIQUE,
	input_file TEXT NOT NULL,
	priority   INTEGER NOT NULL,
	status     TEXT NOT NULL,
	total      INTEGER NOT NULL DEFAULT 0,
	ingested   INTEGER NOT NULL DEFAULT 0,
	output_file TEXT NOT NULL DEFAULT '',
	error_file TEXT NOT NULL DEFAULT '',
	created    INTEGER NOT NULL,
	started    INTEGER NOT NULL DEFAULT 0,
	cancelling INTEGER NOT NULL DEFAULT 0,
	ended      INTEGER NOT NULL DEFAULT 0,
	info       BLOB,
	errors     BLOB
);
CREATE INDEX batches_by_end ON batches (ended, serial);

-- What each commit did, for the other servers.
CREATE TABLE events (serial INTEGER PRIMARY KEY, server TEXT NOT NULL, created INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX events_by_age ON events (created);
`, `
-- With a key, PostgreSQL finds the one row without reading all its dead versions. The columns
-- have new names so that a server of version 1, which would misplace tasks' files, stops writing.
CREATE TABLE keyed_counters (id INTEGER PRIMARY KEY, last_task INTEGER NOT NULL, last_serial INTEGER NOT NULL);
INSERT INTO keyed_counters SELECT 1, task, serial FROM counters;
DROP TABLE counters;
ALTER TABLE keyed_counters RENAME TO counters;

-- The salt is in the names of a task's files. A task that has already run keeps the names that it had.
ALTER TABLE tasks ADD COLUMN salt TEXT NOT NULL DEFAULT '';
UPDATE tasks SET salt = CAST(created AS TEXT) WHERE batch = 0
	AND NOT EXISTS (SELECT 1 FROM subtasks s WHERE s.id BETWEEN tasks.id * 64 AND tasks.id * 64 + 63 AND s.attempt > 0);

ALTER TABLE files ADD COLUMN upload_key TEXT NOT NULL DEFAULT '';
UPDATE files SET upload_key = id;
CREATE UNIQUE INDEX files_by_key ON files (upload_key) WHERE upload_key <> '';

ALTER TABLE batches ADD COLUMN erasure INTEGER NOT NULL DEFAULT 0; -- of its lines: 1 once begun, and 2 once done
UPDATE batches SET erasure = 1 WHERE ended > 0 AND (input_file NOT IN (SELECT id FROM files)
	OR output_file <> '' AND output_file NOT IN (SELECT id FROM files) OR error_file <> '' AND error_file NOT IN (SELECT id FROM files));

-- The place in its list of each file and batch that was deleted lately.
CREATE TABLE tombstones (id TEXT PRIMARY KEY, serial INTEGER NOT NULL, since INTEGER NOT NULL);
CREATE TABLE probes (filler BLOB); -- what Ping last wrote, to see whether it could
`, `
-- A lane gives out its subtasks by turn, so that a batch's lines with a shared prefix run together. Other subtasks have 0.
ALTER TABLE subtasks ADD COLUMN turn INTEGER NOT NULL DEFAULT 0;
DROP INDEX subtasks_ready;
DROP INDEX subtasks_suspect;
CREATE INDEX subtasks_ready ON subtasks (lane, turn, id) WHERE state = 1;
CREATE INDEX subtasks_suspect ON subtasks (lane, turn, id) WHERE state = 2;
`}

// migrate applies the steps that the database lacks, all or none.
func migrate(ctx context.Context, e engine, steps []string) error {
	t, err := e.begin(ctx)
	if err != nil {
		return err
	}
	if err := upgrade(ctx, t, steps); err != nil {
		_ = t.end(ctx, false)
		return err
	}
	return t.end(ctx, true)
}

func upgrade(ctx context.Context, t transaction, steps []string) error {
	if err := t.define(ctx, `CREATE TABLE IF NOT EXISTS lockstep_schema (version INTEGER PRIMARY KEY)`); err != nil {
		return err
	}
	var version int
	if err := t.query(ctx, `SELECT COALESCE(MAX(version), 0) FROM lockstep_schema`, nil, into(&version)); err != nil {
		return err
	}
	if version > len(steps) {
		return fmt.Errorf("a newer Lockstep wrote it (its schema is version %d, and this program knows up to %d); upgrade this server",
			version, len(steps))
	}
	for ; version < len(steps); version++ {
		if err := t.define(ctx, steps[version]); err != nil {
			return fmt.Errorf("make version %d of the schema: %w", version+1, err)
		}
		t.exec(`INSERT INTO lockstep_schema VALUES ($1)`, version+1)
	}
	return t.flush(ctx)
}
