package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unsafe"

	"github.com/spf13/pflag"

	"lockstep/internal/retry"
	"lockstep/source/feed"
	"lockstep/source/lightx2v"
)

const (
	dataVariable = "LIGHTX2V_DATA_URL"
	argsVariable = "LIGHTX2V_ARGS" // gives a handler the flags that describe its model
)

// lightx2vFlags is the flags of LightX2V's deploy worker.
type lightx2vFlags struct {
	set        *pflag.FlagSet
	args       map[string]*string // for the handler, by LightX2V's names
	options    lightx2v.Feed
	data       string
	metricPort int
}

func (l *lightx2vFlags) define(f *pflag.FlagSet) {
	l.args = map[string]*string{}
	for _, flag := range [][2]string{
		{"task", "the pipeline's task, such as t2v"}, {"model-cls", "its model, such as wan2.1"},
		{"stage", "its form, such as multi_stage"}, {"worker", "the part of it to run, such as dit"},
		{"task-name", "the server's name for the task (default: --task)"}, {"model-name", "the server's name for the model (default: --model-cls)"},
		{"model-path", "for the handler"}, {"sf-model-path", "for the handler"}, {"config-json", "for the handler"},
	} {
		l.args[strings.ReplaceAll(flag[0], "-", "_")] = f.String(flag[0], "", flag[1])
	}
	f.Var(checked{"name", "", func(s string) error {
		if s == "" { // as scripts pass for the default
			return nil
		}
		return l.set.Lookup("name").Value.Set(s)
	}}, "identity", "the same as --name")
	f.StringVar(&l.data, "data-url", "", "the server's data: a `folder`, S3 settings as JSON, or @FILE that holds them (default $"+dataVariable+")")
	l.options = lightx2v.Feed{MaxBatch: 1, PollSeconds: 300, PingInterval: 10 * time.Second}
	count(f, &l.options.MaxBatch, 1<<12, "max-batch", "most subtasks that a replica holds")
	count(f, &l.options.PollSeconds, 1<<20, "timeout", "seconds for which the server may keep a fetch waiting")
	f.Var(checked{"seconds", "10", func(s string) error {
		seconds, err := strconv.ParseFloat(s, 64)
		if err != nil || !(seconds >= 0.01 && seconds <= 1<<20) {
			return errors.New("want a number of seconds, from 0.01")
		}
		l.options.PingInterval = time.Duration(seconds * float64(time.Second))
		return nil
	}}, "ping-interval", "between pings of each subtask that is held")
	count(f, &l.metricPort, 1<<16-1, "metric-port", "the same as --metrics-addr 0.0.0.0:N")
}

func (l *lightx2vFlags) feed(server string, ranks *jobFlags, policy retry.Policy) (_ feed.Feed, err error) {
	o := &l.options
	o.Server, o.Secret, o.Retry = cmp.Or(server, "http://127.0.0.1:8080"), strings.TrimSpace(os.Getenv(lightx2v.SecretVar)), policy
	if u, err := url.Parse(o.Server); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil {
		return nil, errors.New("--server: want a URL such as http://HOST:8080, with no password in it")
	}
	for _, name := range []string{"task", "model_cls", "stage", "worker"} {
		if *l.args[name] == "" {
			return nil, fmt.Errorf("--%s is required", name)
		}
	}
	*l.args["task_name"], *l.args["model_name"] = cmp.Or(*l.args["task_name"], *l.args["task"]), cmp.Or(*l.args["model_name"], *l.args["model_cls"])
	o.Keys = [4]string{*l.args["task_name"], *l.args["model_name"], *l.args["stage"], *l.args["worker"]}
	if o.Secret == "" || strings.ContainsFunc(o.Secret, unicode.IsControl) {
		return nil, errors.New("set " + lightx2v.SecretVar + " to the server's key for workers, as one line; there is no default")
	}
	if err := l.completeRanks(ranks); err != nil {
		return nil, err
	}
	if o.Data, err = l.readData(policy); err != nil {
		return nil, fmt.Errorf("--data_url: %w", err)
	}
	if l.metricPort != 0 {
		if l.set.Changed("metrics-addr") {
			return nil, errors.New("give --metric_port or --metrics-addr, not both")
		}
		err = l.set.Set("metrics-addr", fmt.Sprint("0.0.0.0:", l.metricPort))
	}
	return o, err
}

func (l *lightx2vFlags) completeRanks(ranks *jobFlags) error {
	handler := &ranks.handler.Options
	switch {
	case !ranks.handler.given() && ranks.model == "":
		return errors.New("--protocol lightx2v needs --handler, or --model for a language model; docs/reference/protocols.md has a handler for LightX2V's runners")
	case !ranks.handler.given() && *l.args["model_path"]+*l.args["sf_model_path"]+*l.args["config_json"] != "":
		return errors.New("--model_path, --sf_model_path and --config_json are for a handler, and do not go with --model")
	case !ranks.handler.given():
		return nil
	case handler.Prefetch > 0 || handler.BatchSize > l.options.MaxBatch:
		return errors.New("--max_batch says how many subtasks are held; leave out --prefetch, and keep --batch-size within it")
	}
	handler.Prefetch, ranks.handler.Capabilities = l.options.MaxBatch-handler.BatchSize, []string{strings.Join(l.options.Keys[:], "-")}
	args, _ := json.Marshal(l.args) // it is strings
	return os.Setenv(argsVariable, string(args))
}

func (l *lightx2vFlags) readData(policy retry.Policy) (data lightx2v.Data, err error) {
	text := l.data
	if file, isFile := strings.CutPrefix(text, "@"); isFile || text == "" {
		if text, err = secret(dataVariable, file); err != nil {
			return data, err
		}
	} else if strings.HasPrefix(strings.TrimSpace(text), "{") {
		policy.Log.Warn("other users of this host could see the S3 keys in --data_url while the worker started; prefer --data_url @FILE")
		// The ranks get this command line, but the keys through their environment.
		text = strings.Clone(text)
		hideArgument(text)
		if err := os.Setenv(dataVariable, text); err != nil {
			return data, err
		}
	}
	return lightx2v.ParseData(text)
}

// hideArgument takes a flag's value out of os.Args, and out of the command line that ps shows. It spoils every string that was cut from it.
func hideArgument(value string) {
	for i, arg := range os.Args {
		if rest, found := strings.CutSuffix(arg, value); found {
			os.Args[i] = rest
			clear(unsafe.Slice(unsafe.StringData(arg), len(arg))[len(rest):]) // the arguments lie in the memory that the kernel reads
		}
	}
}
