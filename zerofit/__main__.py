from zerofit.cli.main import main

raise SystemExit(main())
