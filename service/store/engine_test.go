package store

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

func (r *rig) openFails(o Options, words string) error {
	r.t.Helper()
	s, err := Open(r.ctx, o)
	if err == nil {
		s.Close()
	}
	if err == nil || !strings.Contains(err.Error(), words) {
		r.t.Fatalf("got %v, want an error with %q", err, words)
	}
	return err
}

func newerSchema(r *rig) {
	r.must(migrate(r.ctx, r.engine, append(slices.Clone(migrations), `CREATE TABLE later (id INTEGER)`)))
	r.must(r.Close())
	_ = r.openFails(r.options, "a newer Lockstep wrote it")
}

func migration(r *rig) {
	r.must(migrate(r.ctx, r.engine, migrations))
	steps := append(slices.Clone(migrations), `ALTER TABLE counters ADD COLUMN extra INTEGER NOT NULL DEFAULT 7`)
	if migrate(r.ctx, r.engine, append(steps, `nonsense`)) == nil {
		r.t.Fatal("a bad step passed")
	}
	r.must(migrate(r.ctx, r.engine, migrations)) // the good step before it was undone
	r.must(migrate(r.ctx, r.engine, steps))
	r.must(migrate(r.ctx, r.engine, steps))
	var extra int
	r.must(r.engine.query(r.ctx, `SELECT extra FROM counters`, nil, into(&extra)))
	r.equal(extra, 7)
}

func failedWriteHarmsNoOther(r *rig) {
	// Hold the writer until all the calls are waiting, so that they share a transaction.
	const calls = 9
	var group sync.WaitGroup
	held, release := make(chan struct{}), make(chan struct{})
	group.Go(func() { _ = r.write(r.ctx, func(*tx) error { close(held); <-release; return nil }) })
	<-held
	withdrawn, withdraw := context.WithCancel(r.ctx)
	failed := make([]bool, calls)
	for i := range calls {
		group.Go(func() {
			ctx, task := r.ctx, Submission{Pipeline: noop, Params: []byte(`{}`)}
			switch i {
			case 4:
				failed[i] = r.write(ctx, func(t *tx) error { t.exec(`INSERT INTO counters VALUES (2, NULL, NULL)`); return nil }) != nil
			case 6:
				failed[i] = errOf(r.Submit(withdrawn, task)) != nil
				close(release)
			default:
				failed[i] = errOf(r.Submit(ctx, task)) != nil
			}
		})
	}
	for waiting := 0; waiting < calls; time.Sleep(time.Millisecond) {
		r.writer.mu.Lock()
		waiting = len(r.writer.calls)
		r.writer.mu.Unlock()
	}
	withdraw()
	group.Wait()
	r.equal(failed, []bool{4: true, 6: true, 8: false})
	r.equal(names(r.claim(r.join("w"), 99)), "1.0#1 2.0#1 3.0#1 4.0#1 5.0#1 6.0#1 7.0#1")
}

// recorder notes the statements that an engine is given, with arguments for each.
type recorder struct {
	engine
	statements *sync.Map
}

type recordedTransaction struct {
	transaction
	statements *sync.Map
}

func (e recorder) begin(ctx context.Context) (transaction, error) {
	t, err := e.engine.begin(ctx)
	return recordedTransaction{t, e.statements}, err
}

func (e recorder) query(ctx context.Context, sql string, args []any, each func(row) error) error {
	e.statements.Store(sql, slices.Clone(args))
	return e.engine.query(ctx, sql, args, each)
}

func (t recordedTransaction) query(ctx context.Context, sql string, args []any, each func(row) error) error {
	t.statements.Store(sql, slices.Clone(args))
	return t.transaction.query(ctx, sql, args, each)
}

func (t recordedTransaction) exec(sql string, args ...any) {
	t.statements.Store(sql, slices.Clone(args))
	t.transaction.exec(sql, args...)
}

// plansUseIndexes runs a task and a batch through their lives, and asks the engine how it runs each statement
// on the two large tables. None may read a table or an index from its start.
func plansUseIndexes(r *rig) {
	r.must(r.peer.Close())
	e, err := openEngine(r.ctx, r.Store.options)
	r.must(err)
	statements := new(sync.Map)
	r.Store, err = open(r.ctx, r.Store.options, recorder{e, statements})
	r.must(err)
	defer r.Close()
	r.peer = r.Store

	r.startBatch("b", 2000)
	r.must(errOf(r.Ingest(r.ctx, "b", 0, lines(0, 2000))))
	r.submitDiamond()
	r.must(errOf(r.Submit(r.ctx, Submission{Pipeline: noop, Params: []byte(`{}`), Key: "k"})))
	if r.shared {
		// Statistics that say nearly all is queued, in one lane, tempt PostgreSQL to walk the primary key.
		r.must(e.query(r.ctx, "ANALYZE", nil, nil))
	}
	w := r.join("w")
	r.report(w, nil, r.claim(w, 2002)...)
	for range 3 {
		r.report(w, crash, r.claim(w, 9)...)
	}
	r.must(r.Resume(r.ctx, 2001))
	r.claim(w, 1)
	r.must(errOf(r.Leases(r.ctx, "w")))
	r.must(errOf(r.Workers(r.ctx)))
	r.watchSilence(silenceLimit)
	r.must(r.Cancel(r.ctx, 2001))
	r.must(errOf(r.Wait(r.ctx, 2001, 2002)))
	r.must(errOf(r.Tasks(r.ctx, Filter{Limit: 1})))
	r.results("b")
	r.must(r.FailBatch(r.ctx, "b", nil))
	data, _ := r.data()
	r.must(errOf(r.Prune(r.ctx, time.Unix(2_000_000_000, 0), data)))

	checked := 0
	for sql, args := range statements.Range {
		if text := sql.(string); strings.Contains(text, "tasks") && !strings.HasPrefix(text, "INSERT") {
			plan := explain(r, e, text, args.([]any))
			if problem := badPlan(text, plan); problem != "" {
				r.t.Errorf("%s:\n%s\n%s", problem, text, plan)
			}
			checked++
		}
	}
	r.equal(checked > 20, true)
}

func explain(r *rig, e engine, sql string, args []any) string {
	if r.shared {
		// Only a prepared statement shows the generic plan, which is the one that runs.
		conn, err := e.(*postgres).readers.Acquire(r.ctx)
		r.must(err)
		defer conn.Release()
		call := strings.Replace("("+strings.Repeat(",NULL", len(args))+")", ",", "", 1)
		results, err := conn.Conn().PgConn().Exec(r.ctx, fmt.Sprintf("PREPARE p AS %s; EXPLAIN (COSTS OFF) EXECUTE p%s; DEALLOCATE p",
			postgresText(sql), strings.TrimSuffix(call, "()"))).ReadAll()
		r.must(err)
		var plan string
		for _, line := range results[1].Rows {
			plan += string(line[0]) + "\n"
		}
		return plan
	}
	plan, err := collect(r.ctx, e, func(r row, line *string) error { return r.Scan(new(int), new(int), new(int), line) },
		"EXPLAIN QUERY PLAN "+sql, args...)
	r.must(err)
	return strings.Join(plan, "\n")
}

func badPlan(sql, plan string) string {
	// On PostgreSQL, a scan with no Index Cond under it reads the whole index.
	if regexp.MustCompile(`SCAN (t|s|tasks|subtasks)\b|Seq Scan on (sub)?tasks|Scan .* on (sub)?tasks.*\n *(Filter|->|$)`).MatchString(plan) {
		return "it scans a table"
	}
	if strings.Contains(sql, "LIMIT") && regexp.MustCompile(`TEMP B-TREE|Sort`).MatchString(plan) {
		return "it sorts"
	}
	for words, index := range map[string]string{"s.state = 1": "subtasks_ready", "s.state = 2": "subtasks_suspect", "state = 3 AND": "subtasks_running",
		"AND state = 3": "subtasks_running", "deadline > 0": "subtasks_timed", "crashed = 2 AND": "subtasks_pardoned",
		"key_hash IN": "tasks_by_key", "batch = $1 LIMIT": "tasks_by_batch"} {
		if strings.Contains(sql, words) && !strings.Contains(plan, index) {
			return "it does not use " + index
		}
	}
	if regexp.MustCompile(`WHERE (t\.)?id (IN|=)`).MatchString(sql) && strings.Contains(plan, "tasks_by_batch (batch=?)") {
		return "it reads a whole batch"
	}
	return ""
}

func TestSQLiteFolder(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "odd ?#%20 name", "state")
	r := newRig(t, Options{Dir: dir})
	r.submit(noop, 1, 0)
	_ = r.openFails(r.options, "another server is using the state folder "+dir)
	files, err := os.ReadDir(dir)
	r.must(err)
	r.equal(len(files), 5) // the database, its log and index, the reserve and the lock
	for _, name := range []string{"", files[0].Name(), files[1].Name(), files[2].Name(), files[3].Name(), files[4].Name()} {
		info, err := os.Stat(filepath.Join(dir, name))
		r.must(err)
		r.equal(info.Mode().Perm()&0o077, os.FileMode(0))
	}
	var journal string
	var synchronous int
	r.must(r.write(r.ctx, func(t *tx) error {
		return t.query(t.ctx, `SELECT * FROM pragma_journal_mode, pragma_synchronous`, nil, into(&journal, &synchronous))
	}))
	r.equal(fmt.Sprint(journal, synchronous), "wal2") // 2 syncs each commit

	r.must(r.Close())
	r.refused(errOf(r.Submit(r.ctx)), errClosed, "closed")
	r.must(os.WriteFile(filepath.Join(dir, "queue.db"), []byte(strings.Repeat("not a database", 99)), 0o600))
	_ = r.openFails(r.options, "queue.db: file is not a database")
}

func TestNetworkMount(t *testing.T) {
	const mounts = `22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
40 22 0:52 / /home rw,relatime shared:20 - nfs4 filer:/home rw,vers=4.2
41 22 1273:181606 / /scratch\040nfs rw - lustre 10.0.0.1@o2ib:/scratch rw,flock
42 40 0:5 / /home/me/local rw - tmpfs nfs rw
`
	for device, want := range map[string]string{"8:1": "", "0:52": "nfs4", "1273:181606": "lustre", "0:5": "", "9:9": ""} {
		if got := networkMount(mounts, device); got != want {
			t.Errorf("device %s is on %q, want %q", device, got, want)
		}
	}
}

func TestBadAddressHidesPassword(t *testing.T) {
	r := &rig{t: t, ctx: t.Context()}
	for _, address := range []string{"postgres://me:hunter2@127.0.0.1:port/db", "postgres://me:hunter2%@127.0.0.1/db", "mysql://me:hunter2@127.0.0.1/db",
		"postgres://127.0.0.1/db?password=hunter2&sslmode=sometimes"} {
		if err := r.openFails(Options{URL: address}, "postgres://USER@HOST"); strings.Contains(err.Error(), "hunter2") {
			t.Error(err)
		}
	}
}
