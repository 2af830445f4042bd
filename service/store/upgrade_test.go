package store

import (
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lockstep/service/pipeline"
)

// schema1Rows are a task whose first stage has made its files, a task that has yet to run,
// and two batches that have ended, of which the first has lost its input file.
const schema1Rows = `UPDATE counters SET task = 4, serial = 20;
INSERT INTO files VALUES (1, 'cat', NULL, 'task', 1, 1), (2, 'kept-in', NULL, 'batch', 1, 1);
INSERT INTO batches (serial, id, input_file, priority, status, total, ingested, created, ended)
	VALUES (3, 'lost', 'lost-in', 0, 'completed', 1, 1, 1, 1900000000000000), (4, 'kept', 'kept-in', 0, 'completed', 1, 1, 1, 1900000000000000);
INSERT INTO lanes VALUES (10, '', 7, 0, 0, '', 1, 0, 1, 0, 0, 1, 0, 0, 0), (11, '', 7, 1, 0, '', 1, 1, 1, 0, 0, 0, 0, 0, 0);
INSERT INTO tasks VALUES (1, 0, NULL, 0, 7, 0, '', '', 101, 0, NULL, '{}'), (2, 0, NULL, 0, 7, 0, '', '', 102, 0, NULL, '{}'),
	(3, 3, NULL, 0, 7, 0, '', '', 1, 0, NULL, 'a lost prompt'), (4, 4, NULL, 0, 7, 0, '', '', 1, 0, NULL, 'a kept prompt');
INSERT INTO subtasks (id, lane, state, attempt, queued, output)
	VALUES (64, 10, 4, 1, 1, '1'), (65, 11, 1, 0, 1, NULL), (128, 10, 1, 0, 1, NULL), (129, 11, 0, 0, 1, NULL)`

func upgradeFromSchema1(t *testing.T, o Options) {
	r := &rig{t: t, ctx: t.Context()}
	stages, err := define(r.parse(`stages: [{name: draw, handler: h, outputs: [sketch]}, {name: paint, handler: h, inputs: [sketch]}]`))
	r.must(err)
	e, err := openEngine(r.ctx, o.withDefaults())
	r.must(err)
	r.must(migrate(r.ctx, e, migrations[:1]))
	old, err := e.begin(r.ctx)
	r.must(err)
	old.exec(`INSERT INTO pipelines VALUES (7, $1)`, stages.text)
	r.must(errors.Join(old.define(r.ctx, schema1Rows), old.end(r.ctx, true), e.close()))

	r = newRig(t, o)
	leases := r.claim(r.join("w"), 9)
	r.equal(names(leases), "1.1#1 2.0#1")
	r.equal([]string{leases[0].Inputs["sketch"], leases[1].Outputs["sketch"]}, []string{"tasks/1/0-1/sketch", "tasks/2-102/0-1/sketch"})
	r.equal(r.submit(noop, 1, 0), int64(5))
	f, err := r.KeyedFile(r.ctx, "cat")
	r.must(err)
	r.equal(f.ID, "cat")

	data, has := r.data("tasks/1/0-1/sketch", "tasks/1/0-1/not ours")
	r.must(r.Cancel(r.ctx, 1))
	r.must(errOf(r.Prune(r.ctx, r.options.Now().Add(time.Second), data)))
	r.equal([]bool{has("tasks/1/0-1/sketch"), has("tasks/1/0-1/not ours")}, []bool{false, true})
	left, err := collect(r.ctx, r.engine, column[int64], `SELECT id FROM tasks ORDER BY id`)
	r.must(err)
	r.equal(left, []int64{2, 4, 5})
}

// schema2Rows are a batch of three lines, of which two have been queued.
const schema2Rows = `UPDATE counters SET last_task = 2, last_serial = 20;
INSERT INTO batches (serial, id, input_file, priority, status, total, ingested, created) VALUES (3, 'b', 'in', 0, 'in_progress', 3, 2, 1);
INSERT INTO tasks VALUES (1, 3, 'line-0', 0, 7, 0, '', '', 1, 0, NULL, '{}', ''), (2, 3, 'line-1', 0, 7, 0, '', '', 1, 0, NULL, '{}', '');
INSERT INTO lanes VALUES (10, 'b', 7, 0, 0, '', 1, 0, 2, 0, 0, 0, 0, 0, 0);
INSERT INTO subtasks (id, lane, state, queued) VALUES (64, 10, 1, 1), (128, 10, 1, 1)`

func upgradeFromSchema2(t *testing.T, o Options) {
	r := &rig{t: t, ctx: t.Context()}
	single, err := define(pipeline.Single(pipeline.Handler("h")))
	r.must(err)
	e, err := openEngine(r.ctx, o.withDefaults())
	r.must(err)
	r.must(migrate(r.ctx, e, migrations[:2]))
	old, err := e.begin(r.ctx)
	r.must(err)
	r.must(old.define(r.ctx, schema2Rows))
	old.exec(`INSERT INTO pipelines VALUES ($1, $2)`, single.digest, single.text)
	old.exec(`UPDATE tasks SET pipeline = $1`, single.digest)
	old.exec(`UPDATE lanes SET pipeline = $1`, single.digest)
	r.must(errors.Join(old.flush(r.ctx), old.end(r.ctx, true), e.close()))

	r = newRig(t, o)
	last := lines(2, 3)
	last[0].Turn = 1
	r.must(errOf(r.Ingest(r.ctx, "b", 2, last)))
	w := r.join("w")
	leases := r.claim(w, 9)
	r.equal(names(leases), "1.0#1 2.0#1 3.0#1")
	r.report(w, nil, leases...)
	r.counts("b", "finalizing settled=true 3/3 +3 -0 x0")
}

func TestUpgradeFromSchema2(t *testing.T) { upgradeFromSchema2(t, inFolder(t)) }

func TestUpgradeFromSchema1(t *testing.T) { upgradeFromSchema1(t, inFolder(t)) }

func TestAnOldFileIsCompactedAndMadePrivate(t *testing.T) {
	r := &rig{t: t, ctx: t.Context(), options: inFolder(t)}
	path := filepath.Join(r.options.Dir, "queue.db")
	db, err := sql.Open("sqlite", path)
	r.must(err)
	_, err = db.Exec(`PRAGMA journal_mode = WAL; CREATE TABLE lockstep_schema (version INTEGER PRIMARY KEY); INSERT INTO lockstep_schema VALUES (1);` +
		migrations[0] + `INSERT INTO pipelines VALUES (1, '` + strings.Repeat("long deleted ", 200_000) + `'); DELETE FROM pipelines`)
	r.must(errors.Join(err, db.Close(), os.Chmod(path, 0o644)))
	r.equal(r.stateHolds("long deleted") > 0, true)

	r = newRig(t, r.options)
	r.equal(r.stateHolds("long deleted"), 0)
	r.equal(r.stateBytes() < 1<<20, true)
	for _, suffix := range []string{"", walSuffix, shmSuffix} {
		info, err := os.Stat(path + suffix)
		r.must(err)
		r.equal(info.Mode().Perm(), os.FileMode(0o600))
	}
}
