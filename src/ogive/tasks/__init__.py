"""Environments with known solutions. Importing this package registers them as `ogive/…`."""

import gymnasium as gym

gym.register("ogive/Bet-v0", "ogive.tasks.bets:Bet")
gym.register("ogive/RareBet-v0", "ogive.tasks.bets:Bet", kwargs={"loss": -300, "chance": 0.005})
gym.register("ogive/Coin-v0", "ogive.tasks.bets:Coin")
gym.register("ogive/Harvest-v0", "ogive.tasks.harvest:Harvest")
gym.register("ogive/SlipperyCliff-v0", "ogive.tasks.cliff:SlipperyCliff", max_episode_steps=50)
gym.register("ogive/Battery-v0", "ogive.tasks.battery:Battery")
gym.register("ogive/GridBattery-v0", "ogive.tasks.grid_battery:GridBattery")
gym.register("ogive/Chain-v0", "ogive.tasks.chain:Chain")
gym.register("ogive/LostSales-v0", "ogive.tasks.lost_sales:LostSales")
gym.register("ogive/GammaHedge-v0", "ogive.tasks.gamma_hedge:GammaHedge")
gym.register("ogive/Liquidation-v0", "ogive.tasks.liquidation:Liquidation")
gym.register("ogive/LostSalesJax-v0", "ogive.environments.compiled.tasks:make_lost_sales")
gym.register("ogive/GammaHedgeJax-v0", "ogive.environments.compiled.tasks:make_gamma_hedge")
gym.register("ogive/LiquidationJax-v0", "ogive.environments.compiled.tasks:make_liquidation")
