//go:build services

package e2e

import (
	"testing"

	"lockstep/test/fixture/services"
)

func TestServicesChaosWithTwoServers(t *testing.T) { runChaos(t, services.Database(t), 2) }
