package egress

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

var (
	// forbidden cannot be reached even by a route: link-local addresses, and
	// the metadata services that some clouds keep outside them.
	forbidden = prefixes(
		"169.254.0.0/16", "fe80::/10", "0.0.0.0/8", "::/128", "224.0.0.0/3", "ff00::/8", "64:ff9b:1::/48",
		"100.100.100.200/32", "168.63.129.16/32", "192.0.0.0/24", "fd00:ec2::/32", "fd20:ce::/32", "fd00:c1::/32",
	)
	internal = prefixes(
		"10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15",
		"2001::/23", "2002::/16", // Teredo and 6to4 lead to IPv4 addresses of any kind
	)
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
)

// plain returns the IPv4 address that an IPv6 one stands for, if any.
func plain(addr netip.Addr) netip.Addr {
	if addr = addr.WithZone("").Unmap(); nat64.Contains(addr) {
		return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	return addr
}

func within(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(addr) })
}

func isRoutable(addr netip.Addr) bool { return addr.IsValid() && !within(forbidden, plain(addr)) }

func isPublic(addr netip.Addr, own []netip.Addr) bool {
	addr = plain(addr)
	return isRoutable(addr) && !within(internal, addr) && (addr.Is4() || globalIPv6.Contains(addr)) && !slices.Contains(own, addr)
}

func ownAddresses() (own []netip.Addr, _ error) {
	addrs, err := net.InterfaceAddrs()
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			own = append(own, plain(prefix.Addr()))
		}
	}
	return own, err
}

func splitAddress(address string) (endpoint, error) {
	host, portText, err := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	if err != nil || portErr != nil || port == 0 || host == "" {
		return endpoint{}, errors.New("an address is written ADDR:PORT")
	}
	return endpoint{host, int(port)}, nil
}

// checkRouteAddress is repeated, for a name, on what it resolves to.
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
