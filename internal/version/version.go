// Package version names this build of Lockstep.
package version

// Version is the release that this build is, or leads up to. scripts/release names its archives by it.
const Version = "0.1.0"
