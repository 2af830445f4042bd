package main

import (
	"testing"

	"github.com/spf13/pflag"

	"lockstep/internal/retry"
	"lockstep/source/lightx2v"
	"lockstep/test/fixture"
)

func TestLightX2VsOtherNamesAndItsMetricPort(t *testing.T) {
	t.Setenv(lightx2v.SecretVar, "key")
	f := pflag.NewFlagSet("worker", pflag.ContinueOnError)
	ranks, monitor, protocol := newJobFlags(f), newMonitorFlags(f, true), protocolFlags(f)
	fixture.Must(t, f.Parse([]string{
		"--protocol=lightx2v", "--model=m", "--data-url=/data", "--metric-port=8001", "--identity=",
		"--task=i2v", "--task-name=s2v", "--model-cls=seko_talk", "--model-name=SekoTalk", "--stage=multi_stage", "--worker=dit",
	}))
	got, err := protocol.feed(nil, ranks, retry.Policy{})
	fixture.Must(t, err)
	if keys, address := got.(*lightx2v.Feed).Keys, monitor.Addr; keys != [4]string{"s2v", "SekoTalk", "multi_stage", "dit"} || address != "0.0.0.0:8001" {
		t.Errorf("got the keys %q and the address %q", keys, address)
	}
}
