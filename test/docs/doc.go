// Package docs tests the documentation: that its links lead somewhere, and that the guide's commands work.
package docs
