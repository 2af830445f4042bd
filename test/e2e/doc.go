// Package e2e tests the lockstep binary as users run it, with real processes,
// signals and files. Tests behind the build tag "real" need a real model and
// Transformers; scripts/test-real runs them.
package e2e
