package cli

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// nvidiaOptions are the options of NVIDIA's plugin that gpuward has no use for. They are accepted,
// so that its manifests keep working, and none is passed over in silence.
type nvidiaOptions struct {
	warnings []string
	// dynamicMIG is the one gate that switches something on.
	dynamicMIG bool
}

func (n *nvidiaOptions) flags(f *pflag.FlagSet) {
	f.Func("feature-gates", "Feature gates of NVIDIA's plugin. One that gpuward lacks gets a warning.", n.setGates)
	for _, name := range []string{"namespace", "image-name", "image-pull-secrets", "image-pull-policy", "service-account-name"} {
		f.Func(name, "Not used.", func(string) error {
			n.warnings = append(n.warnings, fmt.Sprintf("--%s ($%s) has no effect: NVIDIA's plugin uses it for MPS, which is not supported", name, envNames(name)[0]))
			return nil
		})
	}
	f.VisitAll(func(flag *pflag.Flag) {
		flag.Hidden = flag.Hidden || strings.HasPrefix(flag.Usage, "Not ")
	})
}

func (n *nvidiaOptions) setGates(list string) error {
	for entry := range strings.SplitSeq(list, ",") {
		if strings.TrimSpace(entry) == "" {
			continue
		}
		name, value, _ := strings.Cut(entry, "=")
		name = strings.TrimSpace(name)
		enabled, err := strconv.ParseBool(strings.TrimSpace(value))
		if err != nil {
			return fmt.Errorf("entry %q must be NAME=true or NAME=false", entry)
		}
		if name == "DynamicMIG" {
			n.dynamicMIG = enabled
			continue
		}
		warning, known := gateWarning(name, enabled)
		if !known {
			return fmt.Errorf("%q is not a feature gate of NVIDIA's plugin, and gpuward has none of its own", name)
		}
		if warning != "" {
			n.warnings = append(n.warnings, fmt.Sprintf("feature gate %s=%t has no effect: %s", name, enabled, warning))
		}
	}
	return nil
}

// gateWarning returns why gpuward does not do what the gate asks, or "" if it does.
func gateWarning(name string, enabled bool) (warning string, known bool) {
	switch name {
	case "NVMLDeviceHealthCheck":
		if !enabled {
			warning = "use --health-monitoring=off"
		}
	case "ContextualLogging":
		if !enabled {
			warning = "logs are always contextual"
		}
	case "TimeSlicingSettings":
		if !enabled {
			warning = "a claim can always set its time slice"
		}
	case "ConsumableShares":
		if !enabled {
			warning = "--consumable-shares alone decides"
		}
	case "MPSSupport", "PassthroughSupport", "DeviceMetadata",
		"FabricManagerPartitioning", "DRAListTypeAttributes", "LoggingAlphaOptions", "LoggingBetaOptions", "AllAlpha", "AllBeta":
		if enabled {
			warning = "gpuward does not support it"
		}
	case "IMEXDaemonsWithDNSNames", "ComputeDomainCliques", "CrashOnNVLinkFabricErrors", "HostManagedIMEXDaemon":
		warning = "it is for NVIDIA's ComputeDomain driver, which is separate"
	default:
		return "", false
	}
	return warning, true
}
