//go:build !cuda

package main

import (
	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
)

func newCUDABackend(*hardware, hclog.Logger) (backend, error) { return nil, errNoCUDA }

func gpuCommands(*console) []*cobra.Command { return nil }
