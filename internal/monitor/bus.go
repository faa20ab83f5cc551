package monitor

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/host"
	"github.com/gpuward/gpuward/internal/state"
)

// scanBus compares sysfs with the slots. It needs no NVML, so it sees a GPU go while NVML hangs.
func (m *Monitor) scanBus(ctx context.Context) {
	at := time.Now()
	bus, err := m.config.Sysfs.GPUs()
	if err != nil {
		// NVML still shows a lost GPU. We only miss those that it never shows.
		klog.FromContext(ctx).V(5).Info("Cannot list the PCI bus", "err", err)
		return
	}
	m.change(ctx, func(n *state.Node) {
		if n.Maintenance.Active() {
			return // A GPU leaves the bus while it is reset.
		}
		for address := range bus {
			n.Slot(address).OnBus = true
		}
		for i := range n.Slots {
			slot := &n.Slots[i]
			seen := bus[slot.Address]
			slot.OffBus = slot.OnBus && (seen == host.Absent || seen == host.Dead)
			if slot.PassedThrough = seen == host.PassedThrough; slot.PassedThrough {
				slot.Card = nil
			}
			if slot.OffBus {
				subject := health.Subject{Address: slot.Address, UUID: slot.UUID}
				m.channel.Send(health.Observation{Fact: health.Fact{Subject: subject, Kind: health.KindLost, Source: health.SourceSysfs}, At: at})
			}
		}
	})
}
