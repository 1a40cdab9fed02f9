package egress

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

func mustParsePrefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

var (
	// forbidden lists the ranges that not even a route can reach: link-local and multicast addresses, and the
	// metadata services that some clouds keep elsewhere.
	forbidden = mustParsePrefixes(
		"169.254.0.0/16", "fe80::/10", "0.0.0.0/8", "::/128", "224.0.0.0/3", "ff00::/8", "64:ff9b:1::/48",
		"100.100.100.200/32", "168.63.129.16/32", "192.0.0.0/24", "fd00:ec2::/32", "fd20:ce::/32", "fd00:c1::/32",
	)
	// internal lists the ranges that only a route can reach.
	internal = mustParsePrefixes(
		"10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15",
		"2001::/23", "2002::/16", // Teredo and 6to4 lead to IPv4 addresses of any kind
	)
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
)

// canonicalAddr returns the IPv4 address that a mapped or NAT64 address stands for, and any other address
// without its zone.
func canonicalAddr(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	if nat64.Contains(addr) {
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr
}

func inRanges(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// isRoutable reports whether a route may lead to addr.
func isRoutable(addr netip.Addr) bool {
	return addr.IsValid() && !inRanges(forbidden, canonicalAddr(addr))
}

// isPublic reports whether a guest may reach addr without a route. own lists the host's addresses, which never
// count as public.
func isPublic(addr netip.Addr, own []netip.Addr) bool {
	addr = canonicalAddr(addr)
	return isRoutable(addr) && !inRanges(internal, addr) && (addr.Is4() || globalIPv6.Contains(addr)) &&
		!slices.Contains(own, addr)
}

// hostAddresses returns the addresses of the host's interfaces.
func hostAddresses() (own []netip.Addr, _ error) {
	addrs, err := net.InterfaceAddrs()
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			own = append(own, canonicalAddr(prefix.Addr()))
		}
	}
	return own, err
}

// splitAddress parses HOST:PORT. It does not normalize the host.
func splitAddress(address string) (endpoint, error) {
	host, portText, err := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil || port == 0 || host == "" {
		return endpoint{}, errors.New("an address is written ADDR:PORT")
	}
	return endpoint{host, int(port)}, nil
}

// checkRouteAddress validates the Address of a route. What a name resolves to is checked at each dial.
func checkRouteAddress(address string) error {
	to, err := splitAddress(address)
	if err != nil {
		return err
	}
	addr, err := netip.ParseAddr(to.host)
	if err != nil {
		_, err = normalize(to.host)
		return err
	}
	if !isRoutable(addr) {
		return errors.New("a route can never lead to a link-local, multicast or metadata address")
	}
	return nil
}
