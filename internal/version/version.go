// Package version tells which build of gpuward is running.
package version

import "runtime/debug"

// stamp is set by the linker.
var stamp string

// String returns the version stamped by the build, or else the one that Go recorded.
func String() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "v0.0.0-dev"
}
