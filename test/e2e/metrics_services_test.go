//go:build services

package e2e

import (
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"
	"github.com/hashicorp/go-hclog"
	"github.com/tidwall/gjson"

	"lockstep/launcher"
	"lockstep/observe/health"
	"lockstep/observe/metrics"
	"lockstep/test/fixture"
)

// mockHost is a host of two mock GPUs, of which the first has an Xid error whenever xids gets a code.
func mockHost(t *testing.T, xids <-chan uint64) (*metrics.Host, endpoint) {
	var gpus []nvml.Device
	for i := range 2 {
		gpus = append(gpus, &mock.Device{
			GetMigModeFunc:          func() (int, int, nvml.Return) { return 0, 0, nvml.ERROR_NOT_SUPPORTED },
			GetUUIDFunc:             func() (string, nvml.Return) { return fmt.Sprint("GPU-", i), nvml.SUCCESS },
			GetUtilizationRatesFunc: func() (nvml.Utilization, nvml.Return) { return nvml.Utilization{Gpu: 75}, nvml.SUCCESS },
			GetMemoryInfoFunc:       func() (nvml.Memory, nvml.Return) { return nvml.Memory{Total: 8000, Used: 2000}, nvml.SUCCESS },
			GetPowerUsageFunc:       func() (uint32, nvml.Return) { return 350_500, nvml.SUCCESS },
			GetTemperatureFunc:      func(nvml.TemperatureSensors) (uint32, nvml.Return) { return 61, nvml.SUCCESS },
			GetClockInfoFunc:        func(nvml.ClockType) (uint32, nvml.Return) { return 1410, nvml.SUCCESS },
			RegisterEventsFunc:      func(uint64, nvml.EventSet) nvml.Return { return nvml.SUCCESS },
			GetTotalEccErrorsFunc: func(kind nvml.MemoryErrorType, _ nvml.EccCounterType) (uint64, nvml.Return) {
				return map[nvml.MemoryErrorType]uint64{nvml.MEMORY_ERROR_TYPE_CORRECTED: 7}[kind], []nvml.Return{nvml.SUCCESS, nvml.ERROR_NOT_SUPPORTED}[i]
			},
		})
	}
	events := &mock.EventSet{FreeFunc: func() nvml.Return { return nvml.SUCCESS }, WaitFunc: func(ms uint32) (nvml.EventData, nvml.Return) {
		select {
		case xid := <-xids:
			return nvml.EventData{Device: gpus[0], EventType: nvml.EventTypeXidCriticalError, EventData: xid}, nvml.SUCCESS
		case <-time.After(time.Duration(ms) * time.Millisecond):
			return nvml.EventData{}, nvml.ERROR_TIMEOUT
		}
	}}
	lib := &mock.Interface{
		InitFunc:                   func() nvml.Return { return nvml.SUCCESS },
		DeviceGetCountFunc:         func() (int, nvml.Return) { return len(gpus), nvml.SUCCESS },
		DeviceGetHandleByIndexFunc: func(i int) (nvml.Device, nvml.Return) { return gpus[i], nvml.SUCCESS },
		EventSetCreateFunc:         func() (nvml.EventSet, nvml.Return) { return events, nvml.SUCCESS },
		ExtensionsFunc: func() nvml.ExtendedInterface {
			return &mock.ExtendedInterface{LookupSymbolFunc: func(string) error { return nil }}
		},
	}
	var log strings.Builder
	host, err := metrics.Open(metrics.Options{
		Outlets: metrics.Outlets{Addr: "127.0.0.1:0"}, Sensors: func() metrics.Sensors { return health.Open(lib) }, Log: hclog.New(&hclog.LoggerOptions{Output: &log}),
	})
	fixture.Must(t, err)
	t.Cleanup(func() { fixture.Must(t, host.Close(0)) })
	return host, endpoint{t, regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(log.String())}
}

func TestServicesAnXidIsNamedInTheFailureOfARank(t *testing.T) {
	xids := make(chan uint64, 1)
	host, e := mockHost(t, xids)
	gate, open := closeGate(t)
	ended := make(chan error)
	go func() {
		ended <- launcher.Run(t.Context(), launcher.Config{
			Program: "sh", Args: []string{"-c", `while [ -e "$0" ]; do sleep 0.05; done; exit 9`, gate}, NProc: 1, Observer: host,
		})
	}()
	s := awaitSamples(t, e.scrape, samples{
		`rank_up{rank="0"}`: 1, `gpu_utilization_ratio{gpu="GPU-1"}`: 0.75, `gpu_power_watts{gpu="GPU-1"}`: 350.5, `gpu_sm_clock_hertz{gpu="GPU-1"}`: 1.41e9,
		`gpu_ecc_corrected_errors_total{gpu="GPU-0"}`: 7, `gpu_ecc_uncorrected_errors_total{gpu="GPU-0"}`: 0,
	})
	if _, found := s[`gpu_ecc_corrected_errors_total{gpu="GPU-1"}`]; found {
		t.Error("a GPU without ECC has a count of errors")
	}
	xids <- 79
	awaitSamples(t, e.scrape, samples{`gpu_xid_errors_total{gpu="GPU-0"}`: 1, `gpu_last_xid{gpu="GPU-0"}`: 79, `gpu_xid_errors_total{gpu="GPU-1"}`: 0})
	open()
	if err := <-ended; !strings.HasSuffix(fmt.Sprint(err), "exited with code 9, after Xid 79 (the GPU has fallen off the bus) on GPU-0") {
		t.Errorf("got %v", err)
	}
}

func TestServicesPrometheusAnswersEveryQueryOfTheDashboard(t *testing.T) {
	tools, dir := os.Getenv("LOCKSTEP_TEST_PROMETHEUS"), t.TempDir()
	if tools == "" {
		t.Fatal("LOCKSTEP_TEST_PROMETHEUS is not set; run scripts/test-services")
	}
	promtool := func(input string, args ...string) {
		t.Helper()
		cmd := exec.Command(filepath.Join(tools, "promtool"), args...)
		cmd.Dir, cmd.Stdin = dir, strings.NewReader(input)
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("promtool %v: %v\n%s", args, err, out)
		}
	}
	// One token at a time, so that the job outlasts the test.
	j := newJob(t, fixture.Dir(tiny), orderedLines(t, 100_000)...)
	p := j.start(2, "--metrics-addr=:0", "--max-num-seqs=1", "--max-num-batched-tokens=1")
	run := awaitEndpoint(t, p)
	server := startServer(t, "--handler", pacedHandler, "--capability=paced").ready()
	_, gpus := mockHost(t, nil)

	fixture.Must(t, os.CopyFS(dir, os.DirFS(filepath.Join(fixture.Root(), "examples", "monitoring"))))
	fixture.Must(t, os.Mkdir(dir+"/jobs", 0o700))
	for name, text := range map[string]string{
		"prometheus.yml": strings.NewReplacer("15s", "2s", "127.0.0.1:8000", strings.TrimPrefix(server.url, "http://")).Replace(readText(t, dir+"/prometheus.yml")),
		"jobs/1.json":    fmt.Sprintf(`[{"targets": [%q, %q]}]`, run.address, gpus.address),
		"api-key":        serverKey,
	} {
		fixture.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	prometheus := startProgram(t, nil, filepath.Join(tools, "prometheus"),
		"--config.file="+dir+"/prometheus.yml", "--storage.tsdb.path="+dir+"/data", "--web.listen-address=127.0.0.1:0")
	promtool("", "check", "config", "prometheus.yml")
	promtool("", "test", "rules", "alerts_test.yml")
	announcement := regexp.MustCompile(`msg="Listening on" address=(\S+)`)
	waitFor(t, "Prometheus", func() bool { return prometheus.ended() || announcement.MatchString(prometheus.log()) })
	if prometheus.ended() {
		t.Fatal(prometheus.log())
	}
	api := "http://" + announcement.FindStringSubmatch(prometheus.log())[1] + "/api/v1/"

	queries := []string{"sum(up) == 3", `count(lockstep_rank_up{job="lockstep"} == 1) == 2`, "lockstep:replica_ticks:per_active_second"}
	for _, query := range gjson.Get(readText(t, dir+"/dashboard.json"), "panels.#.targets.#.expr|@flatten").Array() {
		queries = append(queries, strings.NewReplacer("$instance", ".+", "$__rate_interval", "1m").Replace(query.Str))
	}
	if len(queries) < 30 {
		t.Fatalf("the dashboard has only these: %q", queries)
	}
	defer func() { t.Logf("without data: %q", queries) }()
	waitFor(t, "data for every query", func() bool {
		server.submit("{}")
		time.Sleep(time.Second) // for the next scrape
		queries = slices.DeleteFunc(queries, func(query string) bool {
			values := gjson.Get(httpGet(t, api+"query?query="+url.QueryEscape(query)), "data.result.#.value.1").Array()
			return slices.ContainsFunc(values, func(v gjson.Result) bool { return v.Str != "NaN" })
		})
		return len(queries) == 0
	})
	if failures := gjson.Get(httpGet(t, api+"rules"), `data.groups.0.rules.#(health=="err")#`).Raw; failures != "[]" {
		t.Errorf("rules have failed: %s", failures)
	}

	manual := readText(t, filepath.Join(fixture.Root(), "docs", "reference", "metrics.md"))
	scrapes := []string{run.text(), gpus.text(), server.text("GET /metrics", "")}
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
	for _, text := range scrapes {
		promtool(text, "check", "metrics")
		for _, m := range regexp.MustCompile(`# TYPE lockstep_(\w+)`).FindAllStringSubmatch(text, -1) {
			if !strings.Contains(manual, "`"+m[1]+"`") && !strings.Contains(manual, "`"+m[1]+"{") {
				t.Errorf("docs/reference/metrics.md lacks %s", m[1])
			}
		}
	}
}
